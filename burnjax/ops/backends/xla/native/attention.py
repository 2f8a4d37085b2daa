"""Flash attention, and attention of the one or few queries of a step of decoding."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.dropout_mask import row_and_column_hashes
from burnjax.ops.base.kernels.attention import (
    AttentionGrads,
    AttentionInputs,
    AttentionOutputs,
    in_float32,
)

_MAX_DECODING_QUERIES = 3


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    arrays = map(upcast, (inputs.query, inputs.key, inputs.value))
    return inputs.bias is None and inputs.softcap is None and can_run(*arrays)


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    """The queries fill the lanes of a vector, and must repay a pass over the keys' gradients."""
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    skips_most = inputs.options.has_own_ranges or inputs.options.window is not None
    return queries > _MAX_DECODING_QUERIES and (skips_most or queries >= min(128, keys / 8))


@in_float32
def fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    batch, heads, queries = inputs.query.shape[:3]
    shapes = [(batch, queries, heads, inputs.value.shape[3]), *[(batch, heads, queries, 1)] * 2]
    arrays = [*_masked(inputs), *_dropout(inputs)]
    y, *stats = call("attention_fwd", arrays, shapes, [inputs.options.quiet])
    return AttentionOutputs(y.swapaxes(1, 2), *stats)


@in_float32
def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    outputs = [saved.y.swapaxes(1, 2), *saved[1:], dy.swapaxes(1, 2)]
    shapes = [x.swapaxes(1, 2).shape for x in (inputs.query, inputs.key, inputs.value)]
    grads = call("attention_bwd", [*_masked(inputs), *_dropout(inputs), *outputs], shapes)
    dquery, dkey, dvalue = (x.swapaxes(1, 2) for x in grads)
    return AttentionGrads(dquery, dkey, dvalue, None, None)


def supports_decoding(inputs: AttentionInputs) -> bool:
    return not inputs.options.quiet and inputs.dropout_key is None and supports(inputs)


def is_decoding_faster(inputs: AttentionInputs, *_: Any) -> bool:
    return inputs.query.shape[2] <= _MAX_DECODING_QUERIES


def decode(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    rows, query = inputs.query.shape[:3], upcast(inputs.query) * inputs.options.scale
    shapes = [(*rows, inputs.value.shape[3]), *[(*rows, 1)] * 2]
    arrays = _masked(inputs._replace(query=query))
    y, *stats = call("attention_decode", arrays, shapes, as_stored=[1, 2])
    return AttentionOutputs(y.astype(inputs.query.dtype), *stats)


def _masked(inputs: AttentionInputs) -> list[Array | None]:
    return [inputs.query, inputs.key, inputs.value, inputs.mask, inputs.start, inputs.end]


def _dropout(inputs: AttentionInputs) -> list[Array | None]:
    if inputs.dropout_key is None or inputs.row is None:
        return [None, None, None]
    hashes = row_and_column_hashes(inputs.dropout_key, inputs.row, inputs.column)
    return [*hashes, inputs.prob.astype(jnp.float32)]
