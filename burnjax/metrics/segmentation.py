"""Segmentation metrics."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax._utils.checks import scalar
from burnjax._utils.logging import logger
from burnjax._utils.padding import without_padding
from burnjax.core.dtypes import describe, is_float
from burnjax.metrics.base import Metric


class Dice(Metric):
    """The Dice coefficient, `2 |X ∩ Y| / (|X| + |Y|)`, pooled over all images and classes.

    It is the micro-averaged F1 score of the pixels. Predictions and targets are masks of 0 and 1,
    both `[batch, classes, height, width]`, or with more spatial dims. It also takes what
    `train.classification` gives: `[batch, ..., classes]` logits and `[batch, ...]` class numbers.
    There, a pixel whose target is no class, such as 255, is left out. Its name is `dice`.

    Args:
        epsilon: Added above and below the line, so that two empty masks score 1.
        include_background: Whether class 0 counts. It always does if it is the only one.

    >>> metric, masks = metrics.Dice(), np.array([[[[1, 1], [1, 0]]], [[[0, 1], [0, 0]]]])
    >>> round(metric.value(metric.measure(masks[:1], masks[1:], rows=np.array([True]))), 6)
    0.5
    """

    name, higher_is_better = "dice", True

    def __init__(self, epsilon: float = 1e-7, include_background: bool = False) -> None:
        scalar("Dice", "epsilon", epsilon, 0)
        self.epsilon, self.include_background = epsilon, include_background

    def zeros(self) -> Array:
        return jnp.zeros(5, jnp.int32)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        """Count the overlap, each side's pixels, the values that are not 0 or 1, and the rows."""
        if is_float(predictions) and not is_float(targets) and _are_logits(predictions, targets):
            pixels = self._from_logits(predictions, targets)
        elif not is_float(predictions) and predictions.shape == targets.shape and targets.ndim > 3:
            pixels = self._from_masks(predictions, targets)
        else:
            # [batch, height, width] would pass for masks whose first row is the background.
            raise ValueError(
                f"Dice got predictions of {describe(predictions)} and targets of "
                f"{describe(targets)}, but expected bool or integer masks of one shape, [batch, "
                "classes, height, width], or [batch, ..., classes] logits with [batch, ...] class "
                "numbers. Turn one logit a pixel into a mask with logits > 0, give a single mask "
                "its class dim with mask[:, None], or move classes last with "
                "jnp.moveaxis(logits, 1, -1)."
            )
        counted = lax.broadcast_in_dim(rows, pixels[0].shape, (0,))
        if is_float(predictions):  # Masks have their classes where a sequence has its steps.
            counted = without_padding(targets, counted)
        return jnp.stack([*((counted & each).sum() for each in pixels), rows.sum()])

    def _from_logits(self, logits: Array, targets: Array) -> list[Array]:
        first, targets = 0 if self.include_background else 1, targets.astype(jnp.int32)
        is_known, has_nan = (targets >= 0) & (targets < logits.shape[-1]), jnp.isnan(logits).any(-1)
        classes = jnp.where(has_nan, logits.shape[-1], logits.argmax(-1))  # A NaN is wrong.
        predicted, actual = is_known & (classes >= first), is_known & (targets >= first)
        return [actual & (classes == targets), predicted, actual, jnp.zeros_like(actual)]

    def _from_masks(self, x: Array, y: Array) -> list[Array]:
        if x.shape[1] > 1 and not self.include_background:
            x, y = x[:, 1:], y[:, 1:]
        is_invalid = ((x != 0) & (x != 1)) | ((y != 0) & (y != 1))
        return [(x == 1) & (y == 1), x == 1, y == 1, is_invalid]

    def value(self, sums: Any) -> float:
        overlap, predicted, actual, invalid, rows = map(int, sums)
        if invalid:
            logger.warning(
                f"Dice is NaN, since {invalid:,} pixels of its masks are neither 0 nor 1. Turn "
                "class numbers into masks with jax.nn.one_hot(x, classes, dtype=bool, axis=1), "
                "and masks of 0 and 255, or soft ones, with a comparison."
            )
        size = predicted + actual + self.epsilon
        return (2 * overlap + self.epsilon) / size if rows and size and not invalid else math.nan


def _are_logits(predictions: Array, targets: Array) -> bool:
    return predictions.shape[:-1] == targets.shape and predictions.shape[-1] > 1
