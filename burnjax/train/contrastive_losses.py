"""Contrastive losses, in which the other rows of a batch are each row's negatives."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax import ops
from burnjax._utils.checks import scalar
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.scope import current_rows
from burnjax.metrics._internal import are_paired
from burnjax.train.output import Output


def contrastive(model: Any, batch: Mapping[str, Any], *, scale: float = 20.0) -> Output:
    """InfoNCE on `model.embed`: each query has to pick its document from those of the batch.

    It is sentence-transformers' `MultipleNegativesRankingLoss`, except that a document which any
    row of the batch pairs with the same query is no negative. Texts are equal if their tokens are.

    Args:
        model: A text model with a pooling.
        batch: `{"query": ..., "document": ...}`, each with `input_ids` and any `attention_mask`.
        scale: Multiplies the cosine similarities. It is 1 over the temperature.
    """
    _check("contrastive", model, "embed", batch, "query", "document")
    scalar("contrastive", "scale", scale, math.ulp(0))
    sides = [_tokens("contrastive", batch[name]) for name in ("query", "document")]
    embeddings = [model.embed(tokens, mask_pad=mask_pad) for tokens, mask_pad in sides]
    pairs = _Pairs.of(embeddings, [_fingerprints(*side) for side in sides])
    logits = scale * (pairs.embeddings[:, 0] @ pairs.embeddings[:, 1].T)
    return pairs.output(_picking_diagonal(logits, pairs.are_negatives))


def clip(model: Any, batch: Mapping[str, Any]) -> Output:
    """CLIP's loss: each image has to pick its text from those of the batch, and the reverse.

    A batch has `pixel_values`, `input_ids` and any `attention_mask`. An image and a text that any
    row of the batch pairs are no negatives of each other.
    """
    pairs, logits = _images_and_texts("clip", model, batch)
    by_image = _picking_diagonal(logits, pairs.are_negatives)
    return pairs.output((by_image + _picking_diagonal(logits.T, pairs.are_negatives.T)) / 2)


def siglip(model: Any, batch: Mapping[str, Any]) -> Output:
    """SigLIP's loss: the binary cross-entropy of each image with each text, summed for each image.

    It takes the batches of `clip`, and leaves out the same pairs.
    """
    pairs, logits = _images_and_texts("siglip", model, batch)
    negatives = jnp.where(pairs.are_negatives, ops.log_sigmoid(-logits), 0).sum(1)
    return pairs.output(-ops.log_sigmoid(jnp.diagonal(logits)) - negatives)


class _Pairs(NamedTuple):
    embeddings: Array  # [batch, 2, width], each of length 1.
    ids: Array  # [batch, 2, 2]
    are_negatives: Array  # [batch, batch]

    @classmethod
    def of(cls, embeddings: list[Array], fingerprints: list[Array]) -> "_Pairs":
        unit = ops.vector_normalize(upcast(jnp.stack(embeddings, 1)), 2, 2)
        ids, rows = jnp.stack(fingerprints, 1), current_rows()
        rows = jnp.ones(len(ids), bool) if rows is None else rows
        return cls(unit, ids, ~are_paired(ids, rows) & rows[:, None] & rows[None])

    def output(self, losses: Array) -> Output:
        return Output(losses, self.embeddings, self.ids)


def _images_and_texts(loss: str, model: Any, batch: Mapping[str, Any]) -> tuple[_Pairs, Array]:
    _check(loss, model, "encode_images", batch, "pixel_values", "input_ids")
    images, (tokens, mask_pad) = jnp.asarray(batch["pixel_values"]), _tokens(loss, batch)
    embeddings = [model.encode_images(images), model.encode_texts(tokens, mask_pad=mask_pad)]
    ids = [_fingerprints(images.reshape(len(images), -1), None), _fingerprints(tokens, mask_pad)]
    return _Pairs.of(embeddings, ids), model.logits(*embeddings)


def _picking_diagonal(logits: Array, are_negatives: Array) -> Array:
    counts = are_negatives | jnp.eye(len(logits), dtype=bool)
    return jnp.negative(jnp.diagonal(ops.log_softmax(jnp.where(counts, logits, -jnp.inf), 1)))


def _fingerprints(values: Array, mask_pad: Array | None) -> Array:
    """Hash each row to 64 bits, as `[batch, 2]`. Padding changes nothing, wherever it is."""
    if is_float(values):
        values = lax.bitcast_convert_type(lax.stop_gradient(values).astype(jnp.float32), jnp.uint32)
    is_real = jnp.ones(values.shape, bool) if mask_pad is None else ~mask_pad
    steps = jnp.arange(1, values.shape[1] + 1)[None] if mask_pad is None else is_real.cumsum(1)
    hashes = (
        _mixed(values.astype(jnp.uint32) + _mixed(steps.astype(jnp.uint32) * np.uint32(seed)))
        for seed in (0x9E3779B1, 0x7FEB352D)
    )
    return jnp.stack([jnp.where(is_real, x, 0).sum(1, jnp.uint32) for x in hashes], 1)


def _mixed(x: Array) -> Array:
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's multipliers.
        x = (x ^ (x >> 15)) * np.uint32(factor)
    return x ^ (x >> 16)


def _tokens(loss: str, batch: Any) -> tuple[Array, Array | None]:
    _check_keys(loss, batch, "input_ids")
    mask = batch.get("attention_mask")
    return jnp.asarray(batch["input_ids"]), None if mask is None else jnp.asarray(mask) == 0


def _check(loss: str, model: Any, method: str, batch: Any, *keys: str) -> None:
    if not hasattr(model, method):
        raise TypeError(f"{loss} got a {type(model).__name__}, but expected a model with {method}.")
    _check_keys(loss, batch, *keys)


def _check_keys(loss: str, batch: Any, *keys: str) -> None:
    if not isinstance(batch, Mapping) or not all(key in batch for key in keys):
        given = f"the keys {[*batch]}" if isinstance(batch, Mapping) else type(batch).__name__
        raise TypeError(f"{loss} got a batch of {given}, but expected a dict with {[*keys]}.")
