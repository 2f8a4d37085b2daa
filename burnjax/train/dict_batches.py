"""Reading transformers' batches, for the losses of classifiers and encoder-decoders."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax._utils.checks import operand
from burnjax._utils.packing import IGNORED_LABEL
from burnjax._utils.padding import marked_as_padded, padding_of
from burnjax.core.dtypes import describe, kind_of
from burnjax.core.errors import suggest

_INPUTS = ("input_ids", "pixel_values", "input_features")
_UNSUPPORTED = ("position_ids", "inputs_embeds", "decoder_inputs_embeds", "encoder_outputs")


def model_inputs(
    loss: str, model: Any, call: Callable[..., Array], batch: Mapping[str, Any]
) -> tuple[Array, dict[str, Array]]:
    """Return the first argument of `call`, and its keywords. Other columns are left alone."""
    if len(found := [name for name in _INPUTS if name in batch]) != 1:
        raise ValueError(
            f"{loss} got a batch with the keys {list(batch)}, but expected one of "
            f"{', '.join(_INPUTS)}."
        )
    if name := next((name for name in _UNSUPPORTED if batch.get(name) is not None), None):
        raise ValueError(f"{loss} got {name}, which no model here takes. Leave it out.")
    inputs, options = operand(loss, batch[found[0]], name=found[0]), dict[str, Array]()
    if found != ["input_ids"]:
        return inputs, options
    if (mask := batch.get("attention_mask")) is not None:
        options["mask_pad"] = operand(loss, mask, name="attention_mask") == 0
    if (is_padding := padding_of(batch["input_ids"])) is not None:
        options["mask_pad"] = jnp.asarray(is_padding) | options.get("mask_pad", False)
        inputs = jnp.where(is_padding & (inputs < 0), 0, inputs)  # That has no embedding.
    if batch.get("segment_ids") is not None:
        options["segment_ids"] = operand(loss, batch["segment_ids"], name="segment_ids")
    takes = inspect.signature(getattr(call, "forward", call)).parameters
    # A tokenizer may give types to a model without any, such as DistilBERT.
    has_types = getattr(getattr(model, "embedding", None), "token_type", True) is not None
    if "token_types" in takes and has_types and batch.get("token_type_ids") is not None:
        options["token_types"] = operand(loss, batch["token_type_ids"], name="token_type_ids")
    if "mask_pad" not in takes and not any(x.kind is x.VAR_KEYWORD for x in takes.values()):
        options.pop("mask_pad", None)
    return inputs, options


def labels_of(loss: str, batch: Mapping[str, Any]) -> tuple[Array, Array]:
    """Return the labels, and which of them count. The metrics leave the others out too."""
    if (name := next((x for x in ("labels", "label") if x in batch), None)) is None:
        raise ValueError(f"{loss} got a batch without labels. {suggest('labels', batch)}")
    labels = operand(loss, batch[name], name=name)
    if kind_of(labels.dtype) != "int":
        raise TypeError(
            f"{loss} got {name} of {describe(labels)}, but expected class numbers. For regression "
            "or several labels a row, write a loss that returns a train.Output."
        )
    labels = labels.astype(jnp.int32)
    is_ignored = labels == IGNORED_LABEL
    if (is_padding := padding_of(batch[name])) is not None:
        is_ignored |= is_padding
    return marked_as_padded(jnp.where(is_ignored, IGNORED_LABEL, labels), is_ignored), ~is_ignored
