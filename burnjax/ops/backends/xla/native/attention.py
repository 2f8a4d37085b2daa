"""Flash attention, with masks, dropout and grouped heads."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.dropout_mask import row_and_column_hashes
from burnjax.ops.base.kernels.attention import AttentionGrads, AttentionInputs, AttentionOutputs


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    return inputs.bias is None and inputs.softcap is None and can_run(*inputs[:3])


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    """The queries fill the lanes of a vector, and must repay a pass over the keys' gradients."""
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    return queries >= max(4, min(128, keys / 8))


def fwd(backend: Backend, inputs: AttentionInputs, quiet: bool, *_: Any) -> AttentionOutputs:
    batch, heads, queries = inputs.query.shape[:3]
    shapes = [(batch, queries, heads, inputs.value.shape[3]), *[(batch, heads, queries, 1)] * 2]
    y, *stats = call("attention_fwd", _arrays(inputs), shapes, [quiet])
    return AttentionOutputs(y.swapaxes(1, 2), *stats)


def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array, *_: Any
) -> AttentionGrads:
    arrays = [*_arrays(inputs), saved.y.swapaxes(1, 2), *saved[1:], dy.swapaxes(1, 2)]
    shapes = [x.swapaxes(1, 2).shape for x in (inputs.query, inputs.key, inputs.value)]
    dquery, dkey, dvalue = (x.swapaxes(1, 2) for x in call("attention_bwd", arrays, shapes))
    return AttentionGrads(dquery, dkey, dvalue, None, None)


def _arrays(inputs: AttentionInputs) -> list[Array | None]:
    last_key = None if inputs.last_key is None else inputs.last_key.astype(jnp.int32)
    arrays = [inputs.query, inputs.key, inputs.value, inputs.mask, last_key]
    if inputs.dropout_key is None or inputs.row is None:
        return [*arrays, None, None, None]
    hashes = row_and_column_hashes(inputs.dropout_key, inputs.row, inputs.key.shape[2])
    return [*arrays, *hashes, inputs.prob.astype(jnp.float32)]
