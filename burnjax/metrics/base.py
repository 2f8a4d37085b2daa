"""What the Learner needs of a metric."""

import abc
from typing import Any

from jax import Array


class Metric(abc.ABC):
    """A figure worked out from sums, which the Learner adds up on the device."""

    name: str
    higher_is_better: bool | None = None  # Must be set for the Learner to monitor the metric.
    reads_loss = False  # If true, `measure` gets each row's loss and weight.

    @abc.abstractmethod
    def zeros(self) -> Any:
        """Return the sums before any batch, as a pytree of arrays."""

    @abc.abstractmethod
    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
        """Return one batch's sums. Only rows where the bool vector `rows` is true may count."""

    def merge(self, total: Any, new: Any) -> Any:
        """Override this to combine batches otherwise than by adding, as a maximum needs."""
        return NotImplemented

    @abc.abstractmethod
    def value(self, sums: Any) -> Any:
        """Work out a float, or an array, from the sums. These are 64-bit NumPy arrays."""
