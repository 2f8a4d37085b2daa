"""Metrics of the loss."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.metrics.base import Ratio


class Mean(Ratio):
    """The weighted mean of one value a row."""

    higher_is_better, reads_loss = False, True

    def __init__(self, name: str) -> None:
        self.name = name

    def measure(self, values: Array, weights: Array, rows: Array) -> Array:
        """Return the weighted sum of the rows' values, and the sum of their weights."""
        weights = jnp.where(rows, weights, 0)
        return jnp.stack([(jnp.where(weights != 0, values, 0) * weights).sum(), weights.sum()])


class Perplexity(Mean):
    """`exp(mean loss)`, for a loss that is a cross-entropy. Its name is `perplexity`.

    It reads the loss, and so needs no logits. Rows count by their weight, which
    `train.language_modelling` sets to their number of tokens.
    """

    def __init__(self) -> None:
        super().__init__("perplexity")

    def value(self, sums: Any) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().value(sums)))
