"""Attention and rotary embeddings."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from burnjax import ops
from burnjax.core.dtypes import upcast
from burnjax.onnx.importer.registry import Flag, op


def _split_heads(x: Array, heads: int) -> Array:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _join_heads(x: Array, rank: int) -> Array:
    return x if rank == 4 else x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


@op("Attention")
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_lengths: Array | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,  # It is always at least float32.
    outputs: int,
) -> tuple[Array, ...]:
    q, k, v = map(_split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    first: Array | int = 0  # The position of the first query among the keys.
    if past_key is not None and past_value is not None:
        first = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    keys, hidden, bias = jnp.arange(k.shape[2]), jnp.zeros((1, 1), bool), None
    if key_lengths is not None:
        lengths = key_lengths.reshape(-1, 1, 1, 1)
        first, hidden = lengths - q.shape[2], keys >= lengths
    ahead = keys - jnp.arange(q.shape[2])[:, None] - first
    if is_causal or right_window_size >= 0:
        hidden |= ahead > (0 if is_causal else right_window_size)
    if left_window_size >= 0:
        hidden |= ahead < -left_window_size
    if mask is not None:
        short = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        if mask.dtype == bool:
            hidden |= ~jnp.pad(mask, short)
        else:
            bias = jnp.pad(mask, short, constant_values=-jnp.inf)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    y = ops.attention(q, k, v, hidden, bias, scale=scale, softcap=softcap or None)
    results = _join_heads(y, query.ndim).astype(query.dtype), k, v
    if outputs < 4:
        return results
    scores = scale * upcast(q) @ upcast(k).repeat(q.shape[1] // k.shape[1], 1).mT
    capped = softcap * jnp.tanh(scores / softcap) if softcap else scores
    masked = jnp.where(hidden, -jnp.inf, capped if bias is None else capped + bias)
    weights = jnp.where(jnp.isneginf(masked).all(3, keepdims=True), 0, ops.softmax(masked, 3))
    return *results, (scores, capped, masked, weights)[qk_matmul_output_mode].astype(query.dtype)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = _split_heads(x, num_heads)
    turned, rest = jnp.split(heads, [rotary_embedding_dim or heads.shape[3]], 3)
    if positions is not None:
        cos, sin = jnp.take(cos, positions, 0), jnp.take(sin, positions, 0)
    cos, sin = cos[:, None], sin[:, None]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, 3)
    pairs = jnp.stack([cos * a - sin * b, sin * a + cos * b], 4 if interleaved else 3)
    return _join_heads(jnp.concatenate([pairs.reshape(turned.shape), rest], 3), x.ndim)
