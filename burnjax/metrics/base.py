"""What the Learner needs of a metric."""

import abc
from typing import Any

from jax import Array


class Metric(abc.ABC):
    """A figure worked out from sums, which the Learner adds up on the device."""

    name: str

    @abc.abstractmethod
    def zeros(self) -> Any:
        """Return the sums before any batch, as a pytree of arrays."""

    @abc.abstractmethod
    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
        """Return one batch's sums. Only rows where the bool vector `rows` is true may count."""

    @abc.abstractmethod
    def value(self, sums: Any) -> float:
        """Work out the figure from the sums, on the host."""
