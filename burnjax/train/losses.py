"""The ready loss functions."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from burnjax import nn, ops
from burnjax.core import Module
from burnjax.core.dtypes import upcast
from burnjax.core.param import autocast, value_of
from burnjax.train.output import Loss, Output


class LanguageModel(Protocol):
    """What `language_modelling` needs of a model."""

    @property
    def head(self) -> nn.Linear: ...

    def features(self, tokens: Array, /) -> Array: ...


def _pair(loss: str, batch: Any) -> tuple[Array, Array]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            f"{loss} got a batch of type {type(batch).__name__}, but expected a pair "
            "(inputs, targets). For other batches, write a loss that returns a train.Output."
        )
    return batch[0], batch[1]


def classification(model: Module, batch: Any) -> Output:
    """Cross-entropy of `model(inputs)`, for a batch of `(inputs, targets)`.

    The logits are `[batch, ..., classes]`, and the targets are `[batch, ...]` class numbers.
    """
    inputs, targets = _pair("classification", batch)
    logits = model(inputs)
    losses = ops.cross_entropy(upcast(logits), targets, reduction="none")
    return Output(losses.mean(range(1, losses.ndim)), logits, targets)


def regression(model: Module, batch: Any) -> Output:
    """Squared error of `model(inputs)`. An output of `[batch, 1]` may have `[batch]` targets."""
    inputs, targets = _pair("regression", batch)
    predictions = model(inputs)
    if predictions.shape == (*targets.shape, 1):
        predictions = predictions[..., 0]
    losses = nn.MseLoss()(upcast(predictions), targets, "none")
    return Output(losses.mean(range(1, losses.ndim)), predictions, targets)


def language_modelling(
    model: LanguageModel, batch: Any, *, pad_tokens: Sequence[int] = ()
) -> Output:
    """Cross-entropy of each next token, through `ops.linear_cross_entropy` to save memory.

    A batch is `[batch, steps + 1]` tokens, or `(inputs, targets)` that are already shifted. The
    model has `features(tokens)`, and the `nn.Linear` `head` that makes logits of them. Targets in
    `pad_tokens` count nowhere. Padding goes at the end of a row.
    """
    if not hasattr(model, "features") or not isinstance(getattr(model, "head", None), nn.Linear):
        raise TypeError(
            f"language_modelling got a {type(model).__name__}, but expected a model with a method "
            "features(tokens) and a Linear field named head, such as models.Gpt."
        )
    if not getattr(model, "_predicts_next_token", True):
        raise TypeError(
            f"language_modelling got a {type(model).__name__} whose head does not predict the next "
            "token. Use train.classification, or a loss of your own."
        )
    if getattr(batch, "ndim", None) == 2:
        batch = batch[:, :-1], batch[:, 1:]
    inputs, targets = _pair("language_modelling", batch)
    pads = jnp.array(pad_tokens, int)
    if any(not 0 <= token < model.head.d_output for token in pad_tokens):
        inputs = jnp.where(jnp.isin(inputs, pads), 0, inputs)  # These have no embedding.
    hidden, head = model.features(inputs), model.head
    losses = ops.linear_cross_entropy(
        autocast(hidden, head.weight),
        head.matrix,
        targets,
        value_of(head.bias),
        pad_tokens=pad_tokens,
        reduction="none",
        dtype=jnp.promote_types(hidden.dtype, jnp.float32),
        will_reduce=True,
    )
    tokens = (~jnp.isin(targets, pads)).sum(1)
    return Output(losses.sum(1) / jnp.maximum(tokens, 1), weight=tokens)


def ready_loss_name(loss: Loss) -> str | None:
    function = loss.func if isinstance(loss, functools.partial) else loss
    is_ready = function in (classification, regression, language_modelling)
    return function.__name__ if is_ready else None


def check_rows(loss: Loss, batch: Any) -> None:
    """Only for a step's own loss. A user's may call a ready one with the steps first."""
    if (name := ready_loss_name(loss)) is None or not isinstance(batch, tuple | list):
        return
    shapes = [each.shape for each in _pair(name, batch) if hasattr(each, "shape")]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"{name} got inputs and targets of shapes {shapes}, but expected the same number of "
            "rows. If these are single items, batch them with a data.DataLoader."
        )
