"""The ready loss functions."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax import nn, ops
from burnjax._utils.logging import logger
from burnjax._utils.packing import IGNORED_LABEL
from burnjax._utils.padding import has_lost_padding, padding_of
from burnjax.core import Module
from burnjax.core.dtypes import describe, kind_of, upcast
from burnjax.train.dict_batches import labels_of, model_inputs
from burnjax.train.output import Loss, Output


def _pair(loss: str, batch: Any) -> tuple[Array, Array]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            f"{loss} got a batch of type {type(batch).__name__}, but expected a pair "
            "(inputs, targets). For other batches, write a loss that returns a train.Output."
        )
    return batch[0], batch[1]


def _warn_of_lost_padding(loss: str, *arrays: Any) -> None:
    if lost := [array for array in arrays if has_lost_padding(array)]:
        logger.warning(
            f"train.{loss} got {describe(lost[0])} that seems to come from a PaddingBatcher, but "
            "without its lengths, so its padding will count. jax.jit, jnp.asarray and JAX's ops "
            "drop them. Pass the batch's own arrays, or step.prepare(batch) to a jitted Step."
        )


def _on_real_steps(call: Callable[..., Array], inputs: Any, is_padding: Array | None) -> Array:
    """Tell a model which steps are padding, if it takes `mask_pad` or `lengths`."""
    if is_padding is None:
        return call(inputs)
    takes = inspect.signature(getattr(call, "forward", call)).parameters
    mask = is_padding.all(tuple(range(2, is_padding.ndim)))
    if kind_of(inputs.dtype) == "int":  # A negative pad value has no embedding.
        inputs = jnp.where(is_padding & (inputs < 0), 0, inputs)
    if "mask_pad" in takes:
        return call(inputs, mask_pad=mask)
    if "lengths" in takes and inputs.ndim <= 3:
        return call(inputs, lengths=(~mask).sum(1))
    return call(inputs)


def _mean_by_row(losses: Array, predictions: Array, targets: Array) -> Output:
    """With padded targets, a row weighs as much as it has real ones."""
    dims = range(1, losses.ndim)
    if (is_padding := padding_of(targets)) is None:
        return Output(losses.mean(dims), predictions, targets)
    is_real = jnp.broadcast_to(~is_padding, losses.shape)
    total, count = jnp.where(is_real, losses, 0).sum(dims), is_real.sum(dims)
    return Output(total / jnp.maximum(count, 1).astype(total.dtype), predictions, targets, count)


def classification(model: Module, batch: Any) -> Output:
    """Cross-entropy of `model(inputs)`, for a batch of `(inputs, targets)`.

    The logits are `[batch, ..., classes]`, and the targets are `[batch, ...]` class numbers.

    A batch may also be transformers' dict: `pixel_values`, or `input_ids` with any
    `attention_mask` and `token_type_ids`. Its `labels` are those of the rows or of the tokens, and
    are -100 where the loss and the metrics ignore them.
    """
    if isinstance(batch, Mapping):
        return _classification_of_dict(model, batch)
    inputs, targets = _pair("classification", batch)
    _warn_of_lost_padding("classification", targets, inputs)
    logits = _on_real_steps(model, inputs, padding_of(inputs))
    losses = ops.cross_entropy(upcast(logits), targets, reduction="none")
    return _mean_by_row(losses, logits, targets)


def _classification_of_dict(model: Module, batch: Mapping[str, Any]) -> Output:
    is_seq2seq = hasattr(getattr(model, "config", None), "decoder_start_token")
    if is_seq2seq or getattr(model, "_predicts_next_token", False):
        raise TypeError(
            f"classification got a {type(model).__name__} that predicts each next token. Use "
            f"train.{'seq2seq' if is_seq2seq else 'language_modelling'}."
        )
    inputs, options = model_inputs("classification", model, model, batch)
    labels, is_scored = labels_of("classification", batch)
    logits = model(inputs, **options)
    if logits.shape[-1] == 1:
        raise ValueError(
            "classification got a model with one output, but expected one for each of two or more "
            "classes. For a regression, use train.regression."
        )
    losses = ops.cross_entropy(upcast(logits), labels, pad_tokens=[IGNORED_LABEL], reduction="none")
    total, count = (x.sum(range(1, losses.ndim)) for x in (losses, is_scored))
    return Output(total / jnp.maximum(count, 1).astype(total.dtype), logits, labels, count)


def regression(model: Module, batch: Any) -> Output:
    """Squared error of `model(inputs)`. An output of `[batch, 1]` may have `[batch]` targets."""
    inputs, targets = _pair("regression", batch)
    _warn_of_lost_padding("regression", targets, inputs)
    predictions = _on_real_steps(model, inputs, padding_of(inputs))
    if predictions.shape == (*targets.shape, 1):
        predictions = predictions[..., 0]
    return _mean_by_row(nn.MseLoss()(upcast(predictions), targets, "none"), predictions, targets)


def ready_loss_name(loss: Loss) -> str | None:
    function = loss.func if isinstance(loss, functools.partial) else loss
    # By its code, since a user's wrapper may have copied the name and the module.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function.__name__ if home.startswith("burnjax.train.") else None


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
