"""Scaled dot-product attention."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, Shape, check_rank, floats, integer, operand, scalar
from burnjax.core.backend_registry import Backend
from burnjax.core.scope import check_key
from burnjax.ops.base import kernels, key_ranges
from burnjax.ops.base.kernels.attention import AttentionInputs, AttentionOptions, AttentionOutputs
from burnjax.ops.base.key_ranges import KeyRanges
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.arithmetic import mul_scalar
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill
from burnjax.ops.tensor.shape import with_shape


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    attn_bias: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    is_causal: bool = False,
    window: int | None = None,
    segment_ids: ArrayLike | None = None,
    quiet_softmax: bool = False,
    dropout: ArrayLike = 0.0,
    dropout_key: Array | None = None,
) -> Array:
    """Scaled dot-product attention: `softmax(scale * query @ key.mT + attn_bias) @ value`.

    Args:
        query: `[batch, heads, seq_q, dim]`.
        key: `[batch, kv_heads, seq_k, dim]`. A divisor of `heads` gives grouped-query attention.
        value: `[batch, kv_heads, seq_k, dim_v]`.
        mask: True hides a key. It broadcasts to `[batch, heads, seq_q, seq_k]`, like `attn_bias`.
        scale: By default, `1 / sqrt(dim)`.
        softcap: Caps each scaled score `s` as `softcap * tanh(s / softcap)`, before the bias.
        is_causal: Query `i` sees only the keys up to its position, which is `i + seq_k - seq_q`.
        window: For sliding-window attention: a query sees only the keys less than this far from
            its position. Time and memory then grow linearly with the length.
        segment_ids: `[batch, seq]` ints, for packed documents: a query sees only the run of equal
            ids that it lies in. `seq_q` and `seq_k` must be equal.
        quiet_softmax: Adds 1 to the softmax's divisor, so that a query can attend to nothing.
        dropout: The probability of dropping a weight after the softmax. It needs `dropout_key`.

    Returns:
        `[batch, heads, seq_q, dim_v]`. A query that sees no key gives zeros. A key that no query
        sees changes nothing, even if it or its value holds NaN.

    >>> value = jnp.array([2.0, 4.0]).reshape(1, 1, 2, 1)
    >>> ops.attention(0 * value, value, value, is_causal=True).ravel().tolist()
    [2.0, 3.0]
    >>> ops.attention(0 * value, value, value, segment_ids=jnp.array([[0, 1]])).ravel().tolist()
    [2.0, 4.0]
    """
    op = "attention"
    queries, keys, values = floats(op, query=query, key=key, value=value)
    shape, ranges, masks = _check_shapes(queries, keys, values), None, []
    if mask is not None:
        mask = _fitting("mask", operand(op, mask, ("bool",), "mask"), shape)
        masks.append(mask)
    if attn_bias is not None:
        attn_bias = _fitting("attn_bias", operand(op, attn_bias, FLOATS, "attn_bias"), shape)
        masks.append(attn_bias == -math.inf)
    if window is not None:
        window = integer(op, "window", window, minimum=1)
    if segment_ids is not None:
        ranges = key_ranges.segments(_checked_segment_ids(segment_ids, shape))
    if (unseen := _unseen_keys(shape, keys.shape[1], masks, ranges, is_causal, window)) is not None:
        # A weight of 0 would not keep out a NaN or an infinity, in either pass.
        keys, values = mask_fill(keys, unseen, 0), mask_fill(values, unseen, 0)
    return attention_in_ranges(
        queries,
        keys,
        values,
        ranges,
        mask,
        attn_bias,
        scale=scale,
        softcap=softcap,
        is_causal=is_causal,
        window=window,
        quiet_softmax=quiet_softmax,
        dropout=dropout,
        dropout_key=dropout_key,
    )


def attention_in_ranges(
    query: Array,
    key: Array,
    value: Array,
    ranges: KeyRanges | None,
    mask: Array | None = None,
    attn_bias: Array | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    is_causal: bool = False,
    window: int | None = None,
    quiet_softmax: bool = False,
    dropout: ArrayLike = 0.0,
    dropout_key: Array | None = None,
) -> Array:
    """`attention` for checked arrays whose hidden keys are finite, such as those of a KV cache."""
    op = "attention"
    query, key, value = floats(op, query=query, key=key, value=value)
    scale = 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scalar(op, "scale", scale)
    if not isinstance(scale, float):  # A traced one, which may need a gradient.
        query, scale = mul_scalar(query, scale), 1.0
    wide = jnp.promote_types(query.dtype, jnp.float32)
    if attn_bias is not None:
        attn_bias = cast(attn_bias, wide)
    if softcap is not None:
        softcap = jnp.asarray(scalar(op, "softcap", softcap, low=math.ulp(0)), wide)
    prob = scalar(op, "dropout", dropout, 0, 1)
    if isinstance(prob, float) and prob == 0:
        dropout_key = None
    else:
        check_key(dropout_key, "attention with dropout")
    if window and all(isinstance(x.shape[2], int) and x.shape[2] <= window for x in (query, key)):
        window = None
    options = AttentionOptions(
        scale, bool(quiet_softmax), bool(is_causal), window, has_own_ranges=ranges is not None
    )
    arrays = query, key, value, attn_bias, softcap, mask, *(ranges or (None, None))
    return _attention(*arrays, dropout_key, jnp.asarray(prob), options=options)


def _check_shapes(query: Array, key: Array, value: Array) -> Shape:
    for name, array in (("query", query), ("key", key), ("value", value)):
        check_rank("attention", name, array, "batch", "heads", "seq", "dim")
    batch, heads, length, width = query.shape
    if (
        (key.shape[0], key.shape[3]) != (batch, width)
        or key.shape[:3] != value.shape[:3]
        or key.shape[1] == 0
        or heads % key.shape[1]
    ):
        raise ValueError(
            f"attention got query {query.shape}, key {key.shape} and value {value.shape}, but "
            f"expected key ({batch}, h, seq_k, {width}) and value ({batch}, h, seq_k, dim), "
            f"where h divides the query's {heads} heads."
        )
    return batch, heads, length, key.shape[2]


def _fitting(name: str, array: Array, shape: Shape) -> Array:
    trailing = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > 4 or any(size not in (1, full) for size, full in trailing):
        raise ValueError(
            f"attention got {name} of shape {array.shape}, but expected one that broadcasts to "
            f"(batch, heads, seq_q, seq_k), which is {shape}."
        )
    return with_shape(array, *[1] * (4 - array.ndim), *array.shape)


def _checked_segment_ids(segment_ids: ArrayLike, shape: Shape) -> Array:
    ids = operand("attention", segment_ids, ("int",), "segment_ids")
    batch, _, queries, keys = shape
    if ids.shape != (batch, queries) or queries != keys:
        raise ValueError(
            f"attention got segment_ids of shape {ids.shape} for {queries} queries and {keys} "
            f"keys, but expected ({batch}, {queries}), and as many keys as queries. For other "
            "lengths, pass a mask."
        )
    return ids


def _unseen_keys(
    shape: Shape,
    key_heads: int,
    masks: list[Array],
    ranges: KeyRanges | None,
    is_causal: bool,
    window: int | None,
) -> Array | None:
    """Mark the keys that are hidden from every query, as `[batch, kv_heads, seq_k, 1]` or less."""
    queries, keys = shape[2:]
    is_by_query = any(x.shape[2] != 1 for x in masks)
    if is_by_query or (window is not None and queries != keys):
        ranges = key_ranges.intersection(ranges, key_ranges.band(queries, keys, is_causal, window))
        if ranges is not None:
            # Between them, the ranges leave out only the keys before the first query's window.
            hull = KeyRanges(ranges.start[:, :1], ranges.end[:, -1:])
            masks = [*masks, key_ranges.is_outside(ranges if is_by_query else hull, keys)]
    if not masks:
        return None
    unseen = functools.reduce(jnp.logical_or, masks).all(2)
    if unseen.shape[1] != 1:
        batch, heads, columns = unseen.shape
        unseen = unseen.reshape(batch, key_heads, heads // key_heads, columns).all(2)
    return unseen[..., None]


def _attention_forward(
    backend: Backend, *arrays: Any, options: AttentionOptions
) -> tuple[Array, tuple[AttentionInputs, AttentionOutputs]]:
    rows, keys = arrays[0].shape[:3], arrays[1].shape[2]
    column = lax.iota(jnp.int32, keys).reshape(1, 1, 1, keys)
    inputs = AttentionInputs._make([*arrays, None, column, options])
    ranges = key_ranges.band(rows[2], keys, options.is_causal, options.window)
    if inputs.start is not None and inputs.end is not None:
        ranges = key_ranges.intersection(ranges, KeyRanges(inputs.start, inputs.end))
    if inputs.mask is not None and inputs.mask.shape[1:] == (1, 1, keys):
        # The mask stays, since padding may also lie between real keys.
        ranges = key_ranges.intersection(ranges, key_ranges.inside_padding(inputs.mask[:, 0, 0]))
    if ranges is not None:
        start, end = (x[:, None, :, None] for x in ranges)
        inputs = inputs._replace(start=start, end=end)
    if inputs.dropout_key is not None:
        inputs = inputs._replace(row=lax.iota(jnp.uint32, math.prod(rows)).reshape(*rows, 1))
    attended = kernels.attention_fwd(backend, inputs)
    return attended.y, (inputs, attended)


def _attention_backward(
    backend: Backend,
    saved: tuple[AttentionInputs, AttentionOutputs],
    dy: Array,
    options: AttentionOptions,
) -> tuple[Array | None, ...]:
    return *kernels.attention_bwd(backend, *saved, dy), *[None] * 5


_attention = Primitive("attention", _attention_forward, _attention_backward)
