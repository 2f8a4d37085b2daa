"""The base class."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


class Metric(abc.ABC):
    """A metric that is computed from sums, which the Learner adds up on the device.

    To write one, subclass it and define `name`, `zeros`, `measure` and `value`.

    Attributes:
        name: Its key in the history, and the name that `monitor` takes.
        higher_is_better: Must be set for the Learner to monitor the metric.
        reads_loss: Whether `measure` gets each row's loss and weight, in place of the predictions
            and the targets.

    >>> class MeanError(metrics.Metric):
    ...     name = "mean_error"
    ...     def zeros(self):
    ...         return jnp.zeros(()), jnp.zeros(())
    ...     def measure(self, predictions, targets, rows):
    ...         return jnp.where(rows, predictions - targets, 0).sum(), rows.sum()
    ...     def value(self, sums):
    ...         return float(sums[0] / sums[1])
    >>> metric, rows = MeanError(), np.array([True, True])
    >>> metric.value(metric.measure(np.array([1.0, 3.0]), np.zeros(2), rows))
    2.0
    """

    name: str
    higher_is_better: bool | None = None
    reads_loss = False

    @abc.abstractmethod
    def zeros(self) -> Any:
        """Return the sums before any batch, as a pytree of arrays."""

    @abc.abstractmethod
    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
        """Return one batch's sums, in the shapes of `zeros`.

        It runs under jit. `rows` is a bool vector that is false for the rows that pad the batch,
        which must not count.
        """

    def merge(self, total: Any, new: Any) -> Any:
        """Combine the sums so far with a batch's. Override it where adding them is wrong.

        A maximum needs that. The default returns `NotImplemented`, and the Learner then adds them.
        """
        return NotImplemented

    @abc.abstractmethod
    def value(self, sums: Any) -> Any:
        """Compute the metric, a float or an array, from the sums as 64-bit NumPy arrays."""

    @property
    def _running(self) -> "Metric":
        """What a training step sums in its place. Those sums must have a fixed size."""
        return self


class RowMetric(Metric):
    """It compares rows across batches. So it measures rows, which an evaluation joins on the host.

    They are a named tuple of arrays, whose `on_host()` copies the rows that count.
    """

    def merge(self, total: Any, new: Any) -> Any:
        """Join the rows of two results of `measure`, on the host."""
        return joined_rows([total, new])


def joined_rows(batches: Sequence[Any]) -> Any:
    filled = [each for each in batches if len(each[0])] or batches[:1]
    return batches[0]._make(map(np.concatenate, zip(*filled, strict=True)))


class Ratio(Metric):
    """Its sums are a total and a count, and its value is their quotient."""

    _dtype: Any = None

    def zeros(self) -> Array:
        return jnp.zeros(2, self._dtype)

    def value(self, sums: Any) -> float:
        return ratio(sums)


def ratio(sums: Any) -> float:
    """The value of a metric whose sums are a total and a count."""
    total, count = map(float, sums)
    return total / count if count else math.nan
