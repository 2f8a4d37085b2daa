"""Classification losses."""

import math
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import PositiveFloat

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_choice, operand, require
from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.nn.checks import nan_unless
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.losses.pointwise import PointwiseLoss, reduced
from burnjax.ops._internal import Reduction, autocast_float32, check_targets, nll_loss, upcast_op

_MIN_BINARY_LOG = -100
_ROUNDING = 1e-5  # A mixture of probabilities can come out just above 1.


def _as_constant(weights: tuple[float, ...] | None) -> Array | None:
    return None if weights is None else jnp.array(weights, jnp.float32)


def _probabilities(loss: str, name: str, x: Array, advice: str = "") -> Array:
    is_outside = (x < -_ROUNDING) | (x > 1 + _ROUNDING)
    require(loss, name, x, ~is_outside, f"probabilities from 0 to 1{advice}")
    return nan_unless(~is_outside, ops.clamp(x, 0, 1))


class CrossEntropyLoss(Module):
    """The cross-entropy of class scores: `-log(softmax(output)[target])`.

    Classes are on the last dim, where PyTorch has them on dim 1. It calls `ops.cross_entropy`, and
    `CrossEntropyLossConfig` describes the options.

    >>> loss = nn.CrossEntropyLossConfig().init()
    >>> round(float(loss(jnp.zeros((1, 2)), jnp.array([1]))), 3)  # log(2)
    0.693
    """

    weights: Array | None
    pad_tokens: tuple[int, ...]
    smoothing: float
    logits: bool = True

    def forward(self, output: Array, targets: Array, reduction: Reduction = "mean") -> Array:
        """Score the output against the target classes.

        Args:
            output: `[..., classes]` logits, or probabilities if `logits` is false.
            targets: `[...]` integers. One that is no class and no padding raises, or gives NaN
                under jit.
            reduction: `"mean"`, `"sum"`, or `"none"` for a loss of `[...]`. The mean divides by the
                total weight of the targets that are not padding.
        """
        if not self.logits:
            return self._from_probabilities(output, targets, reduction)
        return ops.cross_entropy(
            output,
            targets,
            weights=self.weights,
            smoothing=self.smoothing,
            pad_tokens=self.pad_tokens,
            reduction=reduction,
        )

    def _from_probabilities(self, output: Array, targets: Array, reduction: Reduction) -> Array:
        name = "CrossEntropyLoss"
        output = autocast_float32(operand(name, output, FLOATS, "output"))
        check_choice(name, "reduction", reduction, get_args(Reduction))
        checked = check_targets(
            name, output.shape, output.dtype, targets, self.weights, self.smoothing, self.pad_tokens
        )
        probs = ops.mask_fill(upcast_op(output), ~checked.counted[..., None], 1)
        probs = _probabilities(name, "output", probs, ". For scores, set logits=True")
        log_probs = ops.log(ops.clamp_min(probs, math.sqrt(np.finfo(probs.dtype).tiny)))
        return ops.cast(nll_loss(log_probs, checked, reduction), output.dtype)


class CrossEntropyLossConfig(Config):
    """Builds a `CrossEntropyLoss`.

    Attributes:
        pad_tokens: Targets that are left out of the loss. PyTorch's `ignore_index`.
        weights: A weight for each class.
        smoothing: Label smoothing: the fraction of each target that is spread over all classes.
        logits: Whether the output holds logits. Otherwise it holds probabilities, which count as at
            least 1e-19 in float32.
    """

    pad_tokens: tuple[int, ...] | None = None
    weights: tuple[PositiveFloat, ...] | None = None
    smoothing: Fraction | None = None
    logits: bool = True

    def init(self) -> CrossEntropyLoss:
        """Return the loss, to call as `loss(output, targets)`."""
        weights = _as_constant(self.weights)
        return CrossEntropyLoss(weights, self.pad_tokens or (), self.smoothing or 0.0, self.logits)


class BinaryCrossEntropyLoss(PointwiseLoss):
    """Binary cross-entropy: `-t * log(p) - (1 - t) * log(1 - p)`, for targets `t` from 0 to 1.

    The output is `[batch]`, or `[..., labels]` for multi-label classification. It is PyTorch's
    `BCELoss`, or with `logits` its `BCEWithLogitsLoss`. `BinaryCrossEntropyLossConfig` describes
    the options.

    >>> loss = nn.BinaryCrossEntropyLossConfig(logits=True).init()
    >>> round(float(loss(jnp.zeros(2), jnp.ones(2))), 3)  # log(2)
    0.693
    """

    weights: Array | None
    smoothing: float
    logits: bool

    def _losses(self, output: Array, targets: Array) -> Array:
        name = "BinaryCrossEntropyLoss"
        targets = _probabilities(name, "targets", targets)
        classes = output.shape[-1] if output.ndim > 1 else 2
        if self.logits:
            log_p, log_1mp = ops.log_sigmoid(output), ops.log_sigmoid(-output)
        else:
            probs = _probabilities(name, "output", output, ". For scores, set logits=True")
            log_p, log_1mp = _floored_log(probs), _floored_log(1 - probs)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / classes
        losses = -_weighted_log(smoothed, log_p) - _weighted_log(1 - smoothed, log_1mp)
        if self.weights is None:
            return losses
        if self.weights.shape != (classes,):
            raise ValueError(
                f"{name} has {len(self.weights)} weights, but output of shape {output.shape} needs "
                f"{classes}: one for each label of the last dim, or two for a vector."
            )
        weights = self.weights.astype(losses.dtype)
        if output.ndim > 1:
            return ops.mul(losses, weights)
        return losses * (weights[0] * (1 - targets) + weights[1] * targets)


def _floored_log(probs: Array) -> Array:
    log = ops.mask_fill(ops.log(ops.mask_fill(probs, probs == 0, 1)), probs == 0, -math.inf)
    return ops.clamp_min(log, _MIN_BINARY_LOG)


def _weighted_log(mass: Array, log: Array) -> Array:
    """Return `mass * log`, in which an outcome with no mass may be impossible."""
    return mass * ops.mask_fill(log, (mass == 0) & jnp.isinf(log), 0)


class BinaryCrossEntropyLossConfig(Config):
    """Builds a `BinaryCrossEntropyLoss`.

    Attributes:
        weights: For a `[batch]` output, the weights of the targets 0 and 1. Otherwise, one for each
            label. The mean still divides by the number of values.
        smoothing: Label smoothing: a target becomes `t * (1 - smoothing) + smoothing / n`, where
            `n` is 2 for a `[batch]` output, and otherwise the number of labels.
        logits: Whether the output holds logits. Otherwise it holds probabilities, whose logs count
            as at least -100.
    """

    weights: tuple[PositiveFloat, ...] | None = None
    smoothing: Fraction | None = None
    logits: bool = False

    def init(self) -> BinaryCrossEntropyLoss:
        """Return the loss, to call as `loss(output, targets)`."""
        return BinaryCrossEntropyLoss(
            _as_constant(self.weights), self.smoothing or 0.0, self.logits
        )


class KLDivLoss(PointwiseLoss):
    """The Kullback-Leibler divergence: `targets * (log(targets) - output)`.

    The output holds log-probabilities. The targets are probabilities, or with `log_target` their
    logs.
    """

    log_target: bool = False

    def forward(
        self, output: Array, targets: Array, reduction: Reduction | Literal["batch_mean"] = "mean"
    ) -> Array:
        """Compare `output` with `targets` of the same shape.

        `reduction` is `"mean"`, `"sum"`, `"none"`, or `"batch_mean"`, which is PyTorch's
        `"batchmean"`. That one divides the sum by the batch size, and so gives the divergence
        itself.
        """
        check_choice("KLDivLoss", "reduction", reduction, [*get_args(Reduction), "batch_mean"])
        if reduction != "batch_mean":
            return super().forward(output, targets, reduction)
        output = operand("KLDivLoss", output, FLOATS, "output")
        losses = super().forward(upcast_op(output), targets, "none")
        return reduced(self, losses.sum(range(1, losses.ndim)), "mean", output)

    def _losses(self, output: Array, targets: Array) -> Array:
        if self.log_target:
            probs, log_probs = ops.exp(targets), targets
        else:
            advice = ". For their logarithms, set log_target=True"
            probs = _probabilities("KLDivLoss", "targets", targets, advice)
            log_probs = ops.log(ops.clamp_min(probs, np.finfo(probs.dtype).tiny))
        return _weighted_log(probs, log_probs) - _weighted_log(probs, output)


class KLDivLossConfig(WeightlessConfig[KLDivLoss]):
    """Builds a `KLDivLoss`, to call as `loss(output, targets)`.

    Attributes:
        log_target: Whether the targets are log-probabilities too.
    """

    log_target: bool = False
