"""Small calls of attention that need the same compiled kernels as a large one."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cuda.flash_attention import MAX_DECODING_QUERIES
from burnjax.ops.base import kernels, key_ranges
from burnjax.ops.base.kernels.attention import AttentionInputs, AttentionOutputs

# Several tiles of each, the last of them partial.
_QUERIES, _OTHER_KEYS, _WINDOW = 330, 590, 200


def fwd(key: Array, inputs: AttentionInputs) -> tuple[AttentionInputs]:
    seeds = iter(jax.random.split(key, 8))
    (batch, heads, queries), (key_heads, keys) = inputs.query.shape[:3], inputs.key.shape[1:3]
    is_square, group = queries == keys, heads // key_heads
    if queries > MAX_DECODING_QUERIES:
        queries = _QUERIES + queries % 2  # cuDNN pads an odd length.
    keys = queries if is_square else _OTHER_KEYS + keys % 2
    batch, key_heads = min(batch, 2), min(key_heads, 2)
    scores = (batch, key_heads * group, queries, keys)

    def normal(like: Array, *leading: int) -> Array:
        return jax.random.normal(next(seeds), (*leading, like.shape[3]), like.dtype)

    def broadcasting(like: Array) -> Array:
        shape = [1 if old == 1 else new for old, new in zip(like.shape, scores, strict=True)]
        return jax.random.normal(next(seeds), shape, jnp.float32)

    options = dataclasses.replace(inputs.options, window=inputs.options.window and _WINDOW)
    ranges = key_ranges.band(queries, keys, options.is_causal, options.window)
    if options.has_own_ranges:
        ends = jnp.linspace(keys // 2, keys - 9, queries).astype(jnp.int32)[None]
        ranges = key_ranges.intersection(ranges, key_ranges.KeyRanges(ends // 200 * 70, ends))
    start, end = (None, None) if ranges is None else (x[:, None, :, None] for x in ranges)
    rows = lax.iota(jnp.uint32, math.prod(scores[:3])).reshape(*scores[:3], 1)
    drawn = AttentionInputs(
        normal(inputs.query, *scores[:3]) / (math.sqrt(inputs.query.shape[3]) * options.scale or 1),
        normal(inputs.key, batch, key_heads, keys),
        normal(inputs.value, batch, key_heads, keys),
        None if inputs.bias is None else broadcasting(inputs.bias),
        None if inputs.softcap is None else jnp.float32(2),
        None if inputs.mask is None else broadcasting(inputs.mask) > 2,
        start,
        end,
        None if inputs.dropout_key is None else next(seeds),
        jnp.float32(0.2),
        None if inputs.dropout_key is None else rows,
        lax.iota(jnp.int32, keys).reshape(1, 1, 1, keys),
        options,
    )
    return (drawn,)


def bwd(
    key: Array, inputs: AttentionInputs, *_: Any
) -> tuple[AttentionInputs, AttentionOutputs, Array]:
    first, second = jax.random.split(key)
    (drawn,) = fwd(first, inputs)
    saved = kernels.attention_fwd.plain(Backend(), drawn)
    return drawn, saved, jax.random.normal(second, saved.y.shape, saved.y.dtype)


def comparable(outputs: AttentionOutputs) -> tuple[Array, Array]:
    """Algorithms may split the log-sum-exp differently, and a row that sees no key has none."""
    sees_a_key = (outputs.y != 0).any(3, keepdims=True)
    return outputs.y, jnp.where(sees_a_key, outputs.row_max + jnp.log(outputs.row_sum), 0)
