"""Regression losses."""

import math

from jax import Array
from pydantic import PositiveFloat

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_shape, operand, require
from burnjax._utils.padding import padding_of
from burnjax.core import Module
from burnjax.nn.checks import nan_unless
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import PointwiseLoss, filled, reduced
from burnjax.ops._internal import Reduction, upcast_op


class MseLoss(PointwiseLoss):
    """The mean squared error: `(output - targets)²`, with no factor of a half.

    >>> float(nn.MseLoss()(jnp.array([1.0, 3.0]), jnp.zeros(2)))
    5.0
    """

    def _losses(self, output: Array, targets: Array) -> Array:
        error = ops.sub(output, targets)
        return ops.mul(error, error)


class MseLossConfig(WeightlessConfig[MseLoss]):
    """Builds an `MseLoss`, to call as `loss(output, targets)`."""


class LpLoss(PointwiseLoss):
    """`|output - targets| ** p`, with no root. With a `p` of 1, it is PyTorch's `L1Loss`."""

    p: float

    def _losses(self, output: Array, targets: Array) -> Array:
        error = ops.abs(ops.sub(output, targets))
        is_exact = error == 0  # Where a power below 1 has no finite slope.
        return ops.mask_fill(
            ops.powf_scalar(ops.mask_fill(error, is_exact, 1), self.p), is_exact, 0
        )


class LpLossConfig(WeightlessConfig[LpLoss]):
    """Builds an `LpLoss`, to call as `loss(output, targets)`.

    Attributes:
        p: The exponent: 1 for the absolute error, and 2 for the squared error.
    """

    p: PositiveFloat


def _huber(output: Array, targets: Array, delta: float) -> Array:
    error = ops.abs(ops.sub(output, targets))
    near = ops.clamp_max(error, delta)
    return near * (error - 0.5 * near)


class HuberLoss(PointwiseLoss):
    """The Huber loss: quadratic for small errors, and linear for large ones.

    With `e = |output - targets|`, it is `e² / 2` up to `delta`, and `delta * (e - delta / 2)`
    beyond.
    """

    delta: float

    def _losses(self, output: Array, targets: Array) -> Array:
        return _huber(output, targets, self.delta)


class HuberLossConfig(WeightlessConfig[HuberLoss]):
    """Builds a `HuberLoss`, to call as `loss(output, targets)`.

    Attributes:
        delta: The error at which the loss turns from quadratic to linear.
    """

    delta: PositiveFloat


class SmoothL1Loss(PointwiseLoss):
    """The absolute error, made quadratic near 0: a `HuberLoss` divided by its `delta`.

    With `e = |output - targets|`, it is `e² / (2 * beta)` up to `beta`, and `e - beta / 2` beyond.
    """

    beta: float = 1.0

    def _losses(self, output: Array, targets: Array) -> Array:
        return _huber(output, targets, self.beta) / self.beta


class SmoothL1LossConfig(WeightlessConfig[SmoothL1Loss]):
    """Builds a `SmoothL1Loss`, to call as `loss(output, targets)`.

    Attributes:
        beta: The error at which the loss turns from quadratic to linear.
    """

    beta: PositiveFloat = 1.0


class PoissonNllLoss(PointwiseLoss):
    """The Poisson negative log-likelihood of counts: `rate - targets * log(rate)`.

    The rate is `exp(output)`, or without `log_input` the output itself.
    """

    log_input: bool = True
    full: bool = False
    eps: float = 1e-8

    def _losses(self, output: Array, targets: Array) -> Array:
        require("PoissonNllLoss", "targets", targets, targets >= 0, "counts of at least 0")
        if self.log_input:
            is_zero_times_inf = (targets == 0) & (output == -math.inf)
            losses = ops.exp(output) - targets * ops.mask_fill(output, is_zero_times_inf, 0)
        else:
            expected = "rates of at least 0. For their logarithms, set log_input=True"
            require("PoissonNllLoss", "output", output, ~(output < 0), expected)
            losses = output - targets * ops.log(output + self.eps)
        if self.full:
            counts = ops.clamp_min(targets, 1)
            stirling = (counts + 0.5) * ops.log(counts) - counts + 0.5 * math.log(2 * math.pi)
            losses += ops.mask_fill(stirling, targets <= 1, 0)
        return nan_unless(targets >= 0, losses)


class PoissonNllLossConfig(WeightlessConfig[PoissonNllLoss]):
    """Builds a `PoissonNllLoss`, to call as `loss(output, targets)`.

    Attributes:
        log_input: Whether the output holds the logs of the rates.
        full: Whether to add Stirling's approximation of `log(target!)`, for targets above 1.
        eps: Added to a rate before its log is taken. Only used without `log_input`.
    """

    log_input: bool = True
    full: bool = False
    eps: PositiveFloat = 1e-8


class GaussianNLLLoss(Module):
    """The negative log-likelihood of targets under a predicted mean and variance.

    The loss is `(log(var) + (output - targets)² / var) / 2`.
    """

    eps: float = 1e-6
    full: bool = False

    def forward(
        self, output: Array, targets: Array, var: Array, reduction: Reduction = "mean"
    ) -> Array:
        """Compare `output` with `targets`, value by value.

        Args:
            output: The means, of any shape.
            targets: The same shape.
            var: The variances, not their logs. A dim of size 1, or a scalar, shares them.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss in the shape of `output`.
        """
        name, is_padding = "GaussianNLLLoss", padding_of(targets)
        output, var = operand(name, output, FLOATS, "output"), operand(name, var, FLOATS, "var")
        targets = operand(name, targets, name="targets")
        check_shape(name, "targets", targets, output.shape)
        sides = zip(var.shape, output.shape, strict=False)
        if var.ndim not in (0, output.ndim) or any(own not in (1, side) for own, side in sides):
            raise ValueError(
                f"{name} got var of shape {var.shape}, but expected a scalar or {output.shape}, in "
                "which any size may be 1. For one variance a row, pass var[:, None]."
            )
        expected = "variances of at least 0. For their logarithms, pass exp(var)"
        require(name, "var", var, ~(var < 0), expected)
        mean = upcast_op(output)
        var = nan_unless(var >= 0, ops.cast(var, mean.dtype))
        # The floor passes the gradient on, or a variance that fell below it could never rise.
        var = ops.mask_where(var, var < self.eps, var - ops.detach(var) + self.eps)
        errors = filled(mean - ops.cast(targets, mean.dtype), is_padding, 0)
        losses = (ops.log(var) + errors**2 / var) / 2 + self.full * math.log(2 * math.pi) / 2
        return reduced(self, losses, reduction, output, is_padding)


class GaussianNLLLossConfig(WeightlessConfig[GaussianNLLLoss]):
    """Builds a `GaussianNLLLoss`, to call as `loss(output, targets, var)`.

    Attributes:
        eps: A variance counts as at least this.
        full: Whether to add the constant `log(2π) / 2`.
    """

    eps: PositiveFloat = 1e-6
    full: bool = False
