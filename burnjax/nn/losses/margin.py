"""Margin losses."""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_rank, check_shape, floats, operand, require
from burnjax.core import Module
from burnjax.nn.checks import nan_unless
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import PointwiseLoss, is_sign, reduced
from burnjax.ops._internal import Reduction, upcast_op


class HingeEmbeddingLoss(PointwiseLoss):
    """Scores distances: `output` for a target of 1, and `max(0, margin - output)` for one of -1."""

    margin: float = 1.0

    def _losses(self, output: Array, targets: Array) -> Array:
        losses = ops.mask_where(ops.clamp_min(self.margin - output, 0), targets == 1, output)
        return nan_unless(is_sign(self, targets), losses)


class HingeEmbeddingLossConfig(WeightlessConfig[HingeEmbeddingLoss]):
    """Builds a `HingeEmbeddingLoss`, to call as `loss(output, targets)`.

    Attributes:
        margin: The distance from which a dissimilar pair costs nothing.
    """

    margin: float = 1.0


class SoftMarginLoss(PointwiseLoss):
    """The logistic loss of logits, for targets of 1 or -1: `log(1 + exp(-targets * output))`."""

    def _losses(self, output: Array, targets: Array) -> Array:
        return nan_unless(is_sign(self, targets), ops.softplus(-targets * output))


class SoftMarginLossConfig(WeightlessConfig[SoftMarginLoss]):
    """Builds a `SoftMarginLoss`, to call as `loss(output, targets)`."""


class MarginRankingLoss(Module):
    """Ranks pairs of scores: `max(0, margin - targets * (first - second))`."""

    margin: float = 0.0

    def forward(
        self, first: Array, second: Array, targets: Array, reduction: Reduction = "mean"
    ) -> Array:
        """Score each pair.

        Args:
            first: Scores of any shape.
            second: The same shape.
            targets: The same shape: 1 where `first` should be higher, and -1 where `second` should.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of that shape.
        """
        name = "MarginRankingLoss"
        first, second = floats(name, first=first, second=second)
        targets = operand(name, targets, name="targets")
        check_shape(name, "second", second, first.shape)
        check_shape(name, "targets", targets, first.shape)
        lead = upcast_op(first) - upcast_op(second)
        losses = ops.clamp_min(self.margin - ops.cast(targets, lead.dtype) * lead, 0)
        return reduced(self, nan_unless(is_sign(self, targets), losses), reduction, first)


class MarginRankingLossConfig(WeightlessConfig[MarginRankingLoss]):
    """Builds a `MarginRankingLoss`, to call as `loss(first, second, targets)`.

    Attributes:
        margin: The lead from which a pair costs nothing.
    """

    margin: NonNegativeFloat = 0.0


class MultiMarginLoss(Module):
    """The multi-class hinge loss of an SVM.

    It sums `max(0, margin - output[target] + output[i]) ** p` over the other classes `i`, and
    divides by the number of all classes.
    """

    margin: float = 1.0
    p: int = 1

    def forward(self, output: Array, targets: Array, reduction: Reduction = "mean") -> Array:
        """Score the output against the target classes.

        Args:
            output: `[..., classes]` scores.
            targets: `[...]` integers. One that is no class raises, or gives NaN under jit.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[...]`.
        """
        name = "MultiMarginLoss"
        output = operand(name, output, FLOATS, "output")
        targets = operand(name, targets, ("int",), "targets")
        check_rank(name, "output", output, "...", "classes")
        check_shape(name, "targets", targets, output.shape[:-1])
        scores, classes = upcast_op(output), output.shape[-1]
        is_target = jnp.expand_dims(jnp.arange(classes), range(targets.ndim)) == targets[..., None]
        require(name, "targets", targets, is_target.any(-1), f"0 to {classes - 1}")
        own = ops.sum_dim(ops.mask_fill(scores, ~is_target, 0), -1)
        shortfalls = ops.mask_fill(ops.relu(self.margin - own + scores), is_target, 0)
        losses = (shortfalls**self.p).mean(-1)
        return reduced(self, nan_unless(is_target.any(-1), losses), reduction, output)


class MultiMarginLossConfig(WeightlessConfig[MultiMarginLoss]):
    """Builds a `MultiMarginLoss`, to call as `loss(output, targets)`.

    Attributes:
        margin: The target's lead from which another class costs nothing.
        p: 1 for the hinge loss, and 2 for the squared one.
    """

    margin: NonNegativeFloat = 1.0
    p: Literal[1, 2] = 1
