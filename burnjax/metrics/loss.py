"""Metrics of the loss itself."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.metrics.base import Metric


class Mean(Metric):
    """The weighted mean of one value a row."""

    higher_is_better, reads_loss = False, True

    def __init__(self, name: str) -> None:
        self.name = name

    def zeros(self) -> Array:
        return jnp.zeros(2)

    def measure(self, values: Array, weights: Array, rows: Array) -> Array:
        weights = jnp.where(rows, weights, 0)
        return jnp.stack([(jnp.where(weights != 0, values, 0) * weights).sum(), weights.sum()])

    def value(self, sums: Any) -> float:
        return float(sums[0]) / float(sums[1]) if sums[1] else math.nan


class Perplexity(Mean):
    """The exponential of the mean loss, which must be a cross-entropy. It needs no logits."""

    def __init__(self) -> None:
        super().__init__("perplexity")

    def value(self, sums: Any) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().value(sums)))
