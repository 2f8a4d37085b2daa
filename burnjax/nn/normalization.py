"""Normalization."""

import math
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_channels, check_rank, operand
from burnjax.core import Config, Module, Param, State
from burnjax.core.config import Fraction
from burnjax.core.param import uncast
from burnjax.core.scope import current_rows
from burnjax.nn.checks import check_divides
from burnjax.nn.config import WeightlessConfig
from burnjax.ops._internal import (
    autocast_float32,
    batch_norm_inference,
    mixed_batch_norm,
    upcast_op,
)


def _full(size: int, value: float) -> Array:
    return jnp.full(size, value, jnp.float32)


def _gamma_and_beta(size: int, affine: bool) -> tuple[Param | None, Param | None]:
    return (Param(_full(size, 1)), Param(_full(size, 0))) if affine else (None, None)


def _uncast_all(*params: Param | None) -> list[Any]:
    """Near 1, bfloat16 has steps of 1 / 128, which would hide most of what a scale learns."""
    return [None if param is None else uncast(param) for param in params]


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
    """Batch normalization of `[batch, channels, ...]`. PyTorch's `BatchNorm1d` to `BatchNorm3d`.

        y = (x - mean) / sqrt(variance + epsilon) * gamma + beta

    In training, each channel's mean and variance are the batch's, without the rows that `apply`
    marks as padding. The running statistics move towards them, in the module that `apply` returns.
    After `valid()`, or when frozen, it uses the running statistics and leaves them as they are.

    Attributes:
        gamma: The `[channels]` scale. PyTorch's `weight`.
        beta: The `[channels]` shift. PyTorch's `bias`.
        running_mean: `[channels]`.
        running_var: `[channels]`. It averages the biased variance, where PyTorch averages the
            unbiased one.

    >>> layer = nn.BatchNormConfig(1, momentum=0.5).init()
    >>> y, layer = layer.apply(jnp.array([[1.0], [3.0]]))
    >>> layer.running_mean.value.tolist()
    [1.0]
    """

    gamma: Param
    beta: Param
    running_mean: State
    running_var: State
    momentum: float = 0.1
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x = operand("batch_norm", x, FLOATS)
        y = self._normalized(x, *_uncast_all(self.gamma, self.beta))
        # Under mixed precision, the images between two convolutions stay in 16 bits.
        return y if self.gamma.compute_dtype is None else ops.cast(y, x.dtype)

    def _normalized(self, x: Array, gamma: Array, beta: Array) -> Array:
        if not self.training or self._is_frozen():
            mean, variance = self.running_mean.value, self.running_var.value
            return batch_norm_inference(x, gamma, beta, mean, variance, self.epsilon)
        rows = current_rows()
        normalize = ops.batch_norm if self.gamma.compute_dtype is None else mixed_batch_norm
        y, mean, variance = normalize(x, gamma, beta, self.epsilon, rows=rows)
        # A batch without a real row has no statistics to learn from.
        momentum = jnp.where(x.size != 0 and (rows is None or rows.any()), self.momentum, 0)
        for running, batch in ((self.running_mean, mean), (self.running_var, variance)):
            running.update((1 - momentum) * running.value.astype(batch.dtype) + momentum * batch)
        return y

    def _is_frozen(self) -> bool:
        statistics_frozen = self.running_mean.frozen or self.running_var.frozen
        return statistics_frozen or (self.gamma.frozen and self.beta.frozen)


class BatchNormConfig(Config):
    """Builds a `BatchNorm`.

    Attributes:
        num_features: The number of channels, on dim 1.
        epsilon: Added to the variance before its root is taken.
        momentum: The weight of each new batch in the running statistics, as in PyTorch.
    """

    num_features: PositiveInt
    epsilon: PositiveFloat = 1e-5
    momentum: Fraction = 0.1

    def init(self) -> BatchNorm:
        """Return the layer, with a scale and a variance of 1, and a shift and a mean of 0."""
        size = self.num_features
        return BatchNorm(
            gamma=Param(_full(size, 1)),
            beta=Param(_full(size, 0)),
            running_mean=State(_full(size, 0)),
            running_var=State(_full(size, 1)),
            momentum=self.momentum,
            epsilon=self.epsilon,
        )


class LayerNorm(Module):
    """Layer normalization, over the last dim of `[..., d_model]`.

        y = (x - mean) / sqrt(variance + epsilon) * gamma + beta

    Attributes:
        gamma: The `[d_model]` scale. PyTorch's `weight`.
        beta: The `[d_model]` shift, or None. PyTorch's `bias`.

    >>> y = nn.LayerNormConfig(2).init()(jnp.array([1.0, 3.0]))
    >>> [round(x, 3) for x in y.tolist()]
    [-1.0, 1.0]
    """

    gamma: Param
    beta: Param | None = None
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x, (gamma, beta) = _features(self, x, self.gamma), _uncast_all(self.gamma, self.beta)
        return ops.layer_norm(x, gamma, beta, self.epsilon)


class LayerNormConfig(Config):
    """Builds a `LayerNorm`.

    Attributes:
        d_model: The size of the last dim.
        epsilon: Added to the variance before its root is taken.
        bias: Whether to add a trained shift, `beta`.
    """

    d_model: PositiveInt
    epsilon: PositiveFloat = 1e-5
    bias: bool = True

    def init(self) -> LayerNorm:
        """Return the layer. Any scale starts at 1, and any shift at 0."""
        beta = Param(_full(self.d_model, 0)) if self.bias else None
        return LayerNorm(Param(_full(self.d_model, 1)), beta, self.epsilon)


class RmsNorm(Module):
    """RMSNorm, over the last dim of `[..., d_model]`: `x / sqrt(mean(x²) + epsilon) * gamma`.

    Attributes:
        gamma: The `[d_model]` scale. PyTorch's `weight`.
        zero_centered: Whether the scale is `1 + gamma`, as in Gemma and Qwen3.5.
    """

    gamma: Param
    epsilon: float = 1e-5
    zero_centered: bool = False

    def forward(self, x: Array) -> Array:
        x, gamma = _features(self, x, self.gamma), uncast(self.gamma)
        if not self.zero_centered:
            return ops.rms_norm(x, gamma, self.epsilon)
        # In 16 bits, the sum would round away most of gamma.
        y = ops.rms_norm(x, ops.add_scalar(upcast_op(gamma), 1), self.epsilon)
        return autocast_float32(ops.cast(y, jnp.promote_types(x.dtype, gamma.dtype)))


class RmsNormConfig(Config):
    """Builds an `RmsNorm`.

    Attributes:
        d_model: The size of the last dim.
        epsilon: Added to the mean square before its root is taken.
        zero_centered: Whether the scale is `1 + gamma`, so that weight decay draws it to 1.
    """

    d_model: PositiveInt
    epsilon: PositiveFloat = 1e-5
    zero_centered: bool = False

    def init(self) -> RmsNorm:
        """Return the layer, with a scale of 1."""
        gamma = Param(_full(self.d_model, 0 if self.zero_centered else 1))
        return RmsNorm(gamma, self.epsilon, self.zero_centered)


class GroupNorm(Module):
    """Group normalization of `[batch, channels, ...]`.

        y = (x - mean) / sqrt(variance + epsilon) * gamma + beta

    The mean and the variance are those of one row's group of adjacent channels, so they do not
    depend on the batch.

    Attributes:
        gamma: The `[channels]` scale, or None. PyTorch's `weight`.
        beta: The `[channels]` shift, or None. PyTorch's `bias`.
    """

    gamma: Param | None
    beta: Param | None
    num_groups: int
    num_channels: int
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x, (gamma, beta) = _channels(self, x, self.num_channels), _uncast_all(self.gamma, self.beta)
        return ops.group_norm(x, self.num_groups, gamma, beta, self.epsilon)


class GroupNormConfig(Config):
    """Builds a `GroupNorm`.

    Attributes:
        num_groups: The number of groups. It must divide `num_channels`.
        num_channels: The number of channels, on dim 1.
        epsilon: Added to the variance before its root is taken.
        affine: Whether each channel has a trained scale and shift.
    """

    num_groups: PositiveInt
    num_channels: PositiveInt
    epsilon: PositiveFloat = 1e-5
    affine: bool = True

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        check_divides("num_groups", self.num_groups, "num_channels", self.num_channels)
        return self

    def init(self) -> GroupNorm:
        """Return the layer. Any scale starts at 1, and any shift at 0."""
        gamma, beta = _gamma_and_beta(self.num_channels, self.affine)
        return GroupNorm(gamma, beta, self.num_groups, self.num_channels, self.epsilon)


class InstanceNorm(Module):
    """Instance normalization of `[batch, channels, ...]`: a `GroupNorm` with a group a channel.

    It is PyTorch's `InstanceNorm1d` to `InstanceNorm3d`, and keeps no running statistics.

    Attributes:
        gamma: The `[channels]` scale, or None. PyTorch's `weight`.
        beta: The `[channels]` shift, or None. PyTorch's `bias`.
    """

    gamma: Param | None
    beta: Param | None
    num_channels: int
    epsilon: float = 1e-5

    def forward(self, x: Array) -> Array:
        x, (gamma, beta) = _channels(self, x, self.num_channels), _uncast_all(self.gamma, self.beta)
        if math.prod(x.shape[2:]) == 1:
            raise ValueError(
                f"InstanceNorm got input of shape {x.shape}, but expected several values a "
                "channel: one alone always gives beta. Use LayerNorm or BatchNorm."
            )
        return ops.group_norm(x, self.num_channels, gamma, beta, self.epsilon)


class InstanceNormConfig(Config):
    """Builds an `InstanceNorm`.

    Attributes:
        num_channels: The number of channels, on dim 1.
        epsilon: Added to the variance before its root is taken.
        affine: Whether each channel has a trained scale and shift. PyTorch's default is false.
    """

    num_channels: PositiveInt
    epsilon: PositiveFloat = 1e-5
    affine: bool = True

    def init(self) -> InstanceNorm:
        """Return the layer. Any scale starts at 1, and any shift at 0."""
        gamma, beta = _gamma_and_beta(self.num_channels, self.affine)
        return InstanceNorm(gamma, beta, self.num_channels, self.epsilon)


class LocalResponseNorm(Module):
    """Local response normalization of `[batch, channels, ...]`, as in AlexNet.

        y = x / (k + alpha * mean(x²)) ** beta

    The mean is over `size` neighbouring channels, with zeros past the ends. An even window has one
    more channel after its centre than before it.
    """

    size: int
    alpha: float
    beta: float
    k: float

    def forward(self, x: Array) -> Array:
        x = autocast_float32(_channels(self, x))
        wide, shape = upcast_op(x), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
        padding = [((self.size - 1) // 2, self.size // 2), (0, 0)]
        mean = ops.avg_pool2d((wide * wide).reshape(shape), (self.size, 1), 1, padding)
        scale = ops.powf_scalar(self.k + self.alpha * mean, -self.beta)
        return ops.cast(wide * scale.reshape(x.shape), x.dtype)


class LocalResponseNormConfig(WeightlessConfig[LocalResponseNorm]):
    """Builds a `LocalResponseNorm`.

    Attributes:
        size: The number of channels in each window.
        alpha: The factor on the mean square.
        beta: The exponent of the divisor.
        k: Added to the scaled mean square.
    """

    size: PositiveInt
    alpha: NonNegativeFloat = 1e-4
    beta: float = 0.75
    k: PositiveFloat = 1.0
