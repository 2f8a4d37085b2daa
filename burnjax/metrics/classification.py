"""Metrics for classifiers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from burnjax.metrics.base import Metric


class Accuracy(Metric):
    """The share of `[batch, ...]` targets that get the top of their `[batch, ..., classes]` scores.

    Targets equal to `pad_token` count nowhere.
    """

    name = "accuracy"

    def __init__(self, pad_token: int | None = None) -> None:
        self.pad_token = pad_token

    def zeros(self) -> Array:
        return jnp.zeros(2, jnp.uint32)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        if predictions.shape[:-1] != targets.shape:
            raise ValueError(
                f"Accuracy got predictions of shape {predictions.shape} and targets of shape "
                f"{targets.shape}, but expected one score a class on a further, last dim."
            )
        counted = lax.broadcast_in_dim(rows, targets.shape, (0,))
        if self.pad_token is not None:
            counted &= targets.astype(jnp.int32) != self.pad_token
        # argmax takes a NaN for the top score, which must not pass for an answer.
        correct = (predictions.argmax(-1) == targets) & ~jnp.isnan(predictions).any(-1)
        return jnp.stack([(correct & counted).sum(), counted.sum()]).astype(jnp.uint32)

    def value(self, sums: Array) -> float:
        correct, counted = map(int, sums)
        return correct / counted if counted else math.nan
