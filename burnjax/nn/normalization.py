"""Normalization layers."""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_channels, check_rank, operand
from burnjax.core import Config, Module, Param, State
from burnjax.core.config import Fraction
from burnjax.core.param import value_of
from burnjax.core.scope import current_rows
from burnjax.nn.checks import check_divides
from burnjax.ops.nn.normalization import batch_norm_inference
from burnjax.ops.tensor.reduction import upcast_op


def _filled(size: int, value: float) -> Array:
    return jnp.full(size, value, jnp.float32)


def _gamma_and_beta(size: int, affine: bool) -> tuple[Param | None, Param | None]:
    return (Param(_filled(size, 1)), Param(_filled(size, 0))) if affine else (None, None)


def _features(layer: Module, x: Array, gamma: Param) -> Array:
    name, width = type(layer).__name__, gamma.value.shape[0]
    x = operand(name, x, FLOATS)
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"{name} got input of shape {x.shape}, but expected (..., {width}): it normalizes the "
            "last dim. Set d_model to that dim's size, or use GroupNorm for channels on dim 1."
        )
    return x


def _channels(layer: Module, x: Array, count: int | None = None) -> Array:
    name = type(layer).__name__
    x = operand(name, x, FLOATS)
    check_rank(name, "input", x, "batch", "channels", "...")
    if count is not None:
        check_channels(name, x, count, "num_channels")
    return x


class BatchNorm(Module):
    """Normalizes each channel of `[batch, channels, ...]`.

    In training it uses the statistics of the batch's real rows, and moves its running statistics
    towards them. After `valid()`, or when frozen, it uses the running statistics and keeps them.
    """

    gamma: Param
    beta: Param
    running_mean: State
    running_var: State  # Of the biased variance, as in Burn and unlike PyTorch.
    momentum: float = 0.1
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        gamma, beta = self.gamma.value, self.beta.value
        if not self.training or self._is_frozen():
            mean, variance = self.running_mean.value, self.running_var.value
            return batch_norm_inference(x, gamma, beta, mean, variance, self.epsilon)
        rows = current_rows()
        y, mean, variance = ops.batch_norm(x, gamma, beta, self.epsilon, rows=rows)
        # A batch without a real row has no statistics to learn from.
        momentum = jnp.where(x.size != 0 and (rows is None or rows.any()), self.momentum, 0)
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            running.update((1 - momentum) * running.value.astype(batch.dtype) + momentum * batch)
        return y

    def _is_frozen(self) -> bool:
        statistics_frozen = self.running_mean.frozen or self.running_var.frozen
        return statistics_frozen or (self.gamma.frozen and self.beta.frozen)


class BatchNormConfig(Config):
    """`momentum` is the weight of each new batch in the running statistics."""

    num_features: PositiveInt
    epsilon: PositiveFloat = 1e-5
    momentum: Fraction = 0.1

    def init(self) -> BatchNorm:
        size = self.num_features
        return BatchNorm(
            gamma=Param(_filled(size, 1)),
            beta=Param(_filled(size, 0)),
            running_mean=State(_filled(size, 0)),
            running_var=State(_filled(size, 1)),
            momentum=self.momentum,
            epsilon=self.epsilon,
        )


class LayerNorm(Module):
    """Normalizes the last dim of `[..., d_model]`."""

    gamma: Param
    beta: Param | None = None
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x = _features(self, x, self.gamma)
        return ops.layer_norm(x, self.gamma.value, value_of(self.beta), self.epsilon)


class LayerNormConfig(Config):
    d_model: PositiveInt
    epsilon: PositiveFloat = 1e-5
    bias: bool = True

    def init(self) -> LayerNorm:
        beta = Param(_filled(self.d_model, 0)) if self.bias else None
        return LayerNorm(Param(_filled(self.d_model, 1)), beta, self.epsilon)


class RmsNorm(Module):
    """Divides the last dim of `[..., d_model]` by its root mean square."""

    gamma: Param
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        return ops.rms_norm(_features(self, x, self.gamma), self.gamma.value, self.epsilon)


class RmsNormConfig(Config):
    d_model: PositiveInt
    epsilon: PositiveFloat = 1e-5

    def init(self) -> RmsNorm:
        return RmsNorm(Param(_filled(self.d_model, 1)), self.epsilon)


class GroupNorm(Module):
    """Normalizes each run of adjacent channels of `[batch, channels, ...]`, row by row."""

    gamma: Param | None
    beta: Param | None
    num_groups: int
    num_channels: int
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x, gamma, beta = _channels(self, x, self.num_channels), self.gamma, self.beta
        return ops.group_norm(x, self.num_groups, value_of(gamma), value_of(beta), self.epsilon)


class GroupNormConfig(Config):
    num_groups: PositiveInt
    num_channels: PositiveInt
    epsilon: PositiveFloat = 1e-5
    affine: bool = True

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        check_divides("num_groups", self.num_groups, "num_channels", self.num_channels)
        return self

    def init(self) -> GroupNorm:
        gamma, beta = _gamma_and_beta(self.num_channels, self.affine)
        return GroupNorm(gamma, beta, self.num_groups, self.num_channels, self.epsilon)


class InstanceNorm(Module):
    """Normalizes each channel of each row of `[batch, channels, ...]`."""

    gamma: Param | None
    beta: Param | None
    num_channels: int
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x, gamma, beta = _channels(self, x, self.num_channels), self.gamma, self.beta
        if math.prod(x.shape[2:]) == 1:
            raise ValueError(
                f"InstanceNorm got input of shape {x.shape}, but expected several values a "
                "channel: one alone always gives beta. Use LayerNorm or BatchNorm."
            )
        return ops.group_norm(x, self.num_channels, value_of(gamma), value_of(beta), self.epsilon)


class InstanceNormConfig(Config):
    num_channels: PositiveInt
    epsilon: PositiveFloat = 1e-5
    affine: bool = True

    def init(self) -> InstanceNorm:
        gamma, beta = _gamma_and_beta(self.num_channels, self.affine)
        return InstanceNorm(gamma, beta, self.num_channels, self.epsilon)


class LocalResponseNorm(Module):
    """Divides `[batch, channels, ...]` by `(k + alpha * mean(x²)) ** beta`.

    The mean is over `size` neighbouring channels, of which an odd one out comes after.
    """

    size: int
    alpha: float
    beta: float
    k: float

    def forward(self, x: Array) -> Array:
        x = _channels(self, x)
        wide, shape = upcast_op(x), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
        padding = [((self.size - 1) // 2, self.size // 2), (0, 0)]
        mean = ops.avg_pool2d((wide * wide).reshape(shape), (self.size, 1), 1, padding)
        scale = ops.powf_scalar(self.k + self.alpha * mean, -self.beta)
        return ops.cast(wide * scale.reshape(x.shape), x.dtype)


class LocalResponseNormConfig(Config):
    size: PositiveInt
    alpha: NonNegativeFloat = 1e-4
    beta: float = 0.75
    k: PositiveFloat = 1.0

    def init(self) -> LocalResponseNorm:
        return LocalResponseNorm(**dict(self))
