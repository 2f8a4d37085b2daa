"""What a Learner's loss function returns, and the ready ones."""

from typing import Any, NamedTuple

from jax import Array

from burnjax import ops
from burnjax.core import Module


class Output(NamedTuple):
    """A batch's result. The Learner averages `loss`, so that padding counts nowhere."""

    loss: Array  # One value a row.
    predictions: Array | None = None  # For the metrics, with `targets`.
    targets: Array | None = None
    weight: Array | None = None  # How much each row counts, such as its number of tokens.


def classification(model: Module, batch: Any) -> Output:
    """Cross-entropy of `model(inputs)`, for a batch of `(inputs, targets)`."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            f"classification got a batch of type {type(batch).__name__}, but expected a pair "
            "(inputs, targets). For other batches, write a loss that returns a train.Output."
        )
    inputs, targets = batch
    logits = model(inputs)
    losses = ops.cross_entropy(logits, targets, reduction="none")
    return Output(losses.mean(range(1, losses.ndim)), logits, targets)
