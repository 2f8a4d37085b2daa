"""Regression metrics. Predictions and targets have the same shape, `[batch, ...]`."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import integer
from burnjax._utils.padding import without_padding
from burnjax.core.dtypes import upcast
from burnjax.metrics.base import Metric, ratio


def _errors(metric: Metric, predictions: Array, targets: Array, rows: Array) -> tuple[Array, Array]:
    """Return the errors, which are 0 in the padding, and the mask of the real ones."""
    if predictions.shape != targets.shape:
        raise ValueError(
            f"{type(metric).__name__} got predictions of shape {predictions.shape} and targets of "
            f"shape {targets.shape}, but expected the same shape."
        )
    counted = without_padding(targets, lax.broadcast_in_dim(rows, targets.shape, (0,)))
    return jnp.where(counted, upcast(predictions) - upcast(targets), 0), counted


class Mae(Metric):
    """The mean absolute error: `mean(|predictions - targets|)`. Its name is `mae`.

    Both are `[batch, ...]`, of the same shape, and the mean is over all their values.
    """

    name, higher_is_better = "mae", False
    _power = 1

    def zeros(self) -> tuple[Array, Array]:
        return jnp.zeros(()), jnp.zeros((), jnp.int32)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> tuple[Array, Array]:
        errors, counted = _errors(self, predictions, targets, rows)
        return (abs(errors) ** self._power).sum(), counted.sum()

    def value(self, sums: Any) -> float:
        return math.pow(ratio(sums), 1 / self._power)


class Rmse(Mae):
    """The root mean squared error: `sqrt(mean((predictions - targets)²))`. Its name is `rmse`.

    Both are `[batch, ...]`, of the same shape, and the mean is over all their values.

    >>> metric = metrics.Rmse()
    >>> metric.value(metric.measure(np.array([1.0, 7.0]), np.zeros(2), np.array([True, True])))
    5.0
    """

    name, _power = "rmse", 2


class _Moments(NamedTuple):
    size: Array
    origin: Array  # One of the targets. A mean about it keeps its digits under a large offset.
    mean: Array
    spread: Array  # The sum of squares about the mean.
    squared_errors: Array


class R2(Metric):
    """The coefficient of determination: `1 - mean squared error / variance of the targets`.

    Predictions and targets are `[batch]`, or `[batch, ..., outputs]`. Its name is `r2`.

    Args:
        outputs: The size of their last dim. The result is the mean of each output's R².
    """

    name, higher_is_better = "r2", True

    def __init__(self, outputs: int = 1) -> None:
        self.outputs = integer("R2", "outputs", outputs, minimum=1)

    def zeros(self) -> _Moments:
        return _Moments._make(jnp.zeros(self.outputs) for _ in _Moments._fields)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> _Moments:
        errors, counted = _errors(self, predictions, targets, rows)
        columns = targets.shape[-1] if targets.ndim > 1 else 1
        if columns != self.outputs:
            raise ValueError(
                f"R2 got targets of shape {targets.shape}, but expected {self.outputs} on the last "
                f"dim. Use R2(outputs={columns})."
            )
        errors, counted, values = (
            x.reshape(-1, columns) for x in (errors, counted, upcast(targets))
        )
        count, origin = counted.sum(0), jnp.nan_to_num(jnp.where(counted, values, -jnp.inf).max(0))
        offsets = jnp.where(counted, values - origin[None], 0)
        mean = offsets.sum(0) / jnp.maximum(count, 1)
        spread = (jnp.where(counted, offsets - mean[None], 0) ** 2).sum(0)
        return _Moments(count.astype(mean.dtype), origin, mean, spread, (errors**2).sum(0))

    def merge(self, total: _Moments, new: _Moments) -> _Moments:
        """Combine the means and the sums of squares of two sets of rows."""
        count, origin = total.size + new.size, jnp.where(total.size, total.origin, new.origin)
        gap = jnp.where(new.size, new.origin - origin + new.mean - total.mean, 0)
        share = new.size / jnp.maximum(count, 1)
        spread = total.spread + new.spread + gap**2 * total.size * share
        errors = total.squared_errors + new.squared_errors
        return _Moments(count, origin, total.mean + gap * share, spread, errors)

    def value(self, sums: Any) -> float:
        """Return R², or NaN for under two rows. Constant targets give 1 if met, and else 0."""
        if sums.size[0] < 2 or not np.isfinite(sums.squared_errors).all():
            return math.nan
        unexplained = sums.squared_errors / np.where(sums.spread, sums.spread, 1)
        return float(np.mean(np.where(sums.spread, 1 - unexplained, sums.squared_errors == 0)))
