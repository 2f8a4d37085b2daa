"""Losses for real values and for counts."""

import math

from jax import Array
from pydantic import PositiveFloat

from burnjax import ops
from burnjax.core import Config
from burnjax.nn.checks import nan_unless, require
from burnjax.nn.losses.pointwise import PointwiseLoss


class MseLoss(PointwiseLoss):
    """The squared error, with no factor of a half."""

    def _losses(self, output: Array, targets: Array) -> Array:
        error = ops.sub(output, targets)
        return ops.mul(error, error)


class MseLossConfig(Config):
    def init(self) -> MseLoss:
        return MseLoss()


class LpLoss(PointwiseLoss):
    """`|error| ** p`, with no root. A `p` of 1 gives the absolute error."""

    p: float

    def _losses(self, output: Array, targets: Array) -> Array:
        error = ops.abs(ops.sub(output, targets))
        is_exact = error == 0  # Where a power below 1 has no finite slope.
        return ops.mask_fill(
            ops.powf_scalar(ops.mask_fill(error, is_exact, 1), self.p), is_exact, 0
        )


class LpLossConfig(Config):
    p: PositiveFloat

    def init(self) -> LpLoss:
        return LpLoss(self.p)


def _huber(output: Array, targets: Array, delta: float) -> Array:
    error = ops.abs(ops.sub(output, targets))
    near = ops.clamp_max(error, delta)
    return near * (error - 0.5 * near)


class HuberLoss(PointwiseLoss):
    """Half the squared error up to `delta`, and a straight line beyond."""

    delta: float

    def _losses(self, output: Array, targets: Array) -> Array:
        return _huber(output, targets, self.delta)


class HuberLossConfig(Config):
    delta: PositiveFloat

    def init(self) -> HuberLoss:
        return HuberLoss(self.delta)


class SmoothL1Loss(PointwiseLoss):
    """The absolute error, rounded off within `beta`."""

    beta: float = 1.0

    def _losses(self, output: Array, targets: Array) -> Array:
        return _huber(output, targets, self.beta) / self.beta


class SmoothL1LossConfig(Config):
    beta: PositiveFloat = 1.0

    def init(self) -> SmoothL1Loss:
        return SmoothL1Loss(self.beta)


class PoissonNllLoss(PointwiseLoss):
    """The negative log-likelihood of counts, under the rates `output` or `exp(output)`."""

    log_input: bool = True
    full: bool = False
    eps: float = 1e-8

    def _losses(self, output: Array, targets: Array) -> Array:
        require("PoissonNllLoss", "targets", targets, targets >= 0, "counts of at least 0")
        if self.log_input:
            losses = ops.exp(output) - targets * ops.mask_fill(output, _is_void(output, targets), 0)
        else:
            expected = "rates of at least 0. For their logarithms, set log_input=True"
            require("PoissonNllLoss", "output", output, ~(output < 0), expected)
            losses = output - targets * ops.log(output + self.eps)
        if self.full:
            counts = ops.clamp_min(targets, 1)
            stirling = (counts + 0.5) * ops.log(counts) - counts + 0.5 * math.log(2 * math.pi)
            losses += ops.mask_fill(stirling, targets <= 1, 0)
        return nan_unless(targets >= 0, losses)


def _is_void(log_rates: Array, counts: Array) -> Array:
    return (counts == 0) & (log_rates == -math.inf)


class PoissonNllLossConfig(Config):
    """`full` adds Stirling's form of `log(target!)`. `eps` is added to a rate before its log."""

    log_input: bool = True
    full: bool = False
    eps: PositiveFloat = 1e-8

    def init(self) -> PoissonNllLoss:
        return PoissonNllLoss(**dict(self))
