"""Scaled dot-product attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from burnjax._utils.checks import FLOATS, Shape, check_rank, floats, operand, scalar
from burnjax.core.backend_registry import Backend, current_backend, kernels_of
from burnjax.core.scope import check_key
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.attention import AttentionInputs, AttentionOutputs
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.arithmetic import mul_scalar
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill
from burnjax.ops.tensor.reduction import upcast_op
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
        is_causal: Query `i` sees only the keys up to `i + seq_k - seq_q`.
        quiet_softmax: Adds 1 to the softmax's divisor, so that a query can attend to nothing.
        dropout: The probability of dropping a weight after the softmax. It needs `dropout_key`.

    Returns:
        `[batch, heads, seq_q, dim_v]`. A query that sees no key gives zeros. A key that no query
        sees changes nothing, even if it or its value holds NaN.

    >>> value = jnp.array([2.0, 4.0]).reshape(1, 1, 2, 1)
    >>> ops.attention(0 * value, value, value, is_causal=True).ravel().tolist()
    [2.0, 3.0]
    """
    op = "attention"
    queries, keys, values = floats(op, query=query, key=key, value=value)
    scores_shape = _check_shapes(queries, keys, values)
    scale = 1 / math.sqrt(max(queries.shape[3], 1)) if scale is None else scalar(op, "scale", scale)
    wide = jnp.promote_types(queries.dtype, jnp.float32)
    if mask is not None:
        mask = _fitting("mask", operand(op, mask, ("bool",), "mask"), scores_shape)
    if attn_bias is not None:
        attn_bias = cast(operand(op, attn_bias, FLOATS, "attn_bias"), wide)
        attn_bias = _fitting("attn_bias", attn_bias, scores_shape)
    if softcap is not None:
        softcap = jnp.asarray(scalar(op, "softcap", softcap, low=math.ulp(0)), wide)
    prob = scalar(op, "dropout", dropout, 0, 1)
    if isinstance(prob, float) and prob == 0:
        dropout_key = None
    else:
        check_key(dropout_key, "attention with dropout")
    extras = attn_bias, softcap, mask, dropout_key
    if mask is not None or attn_bias is not None:
        # A weight of 0 would not keep out a NaN or an infinity, in either pass.
        unseen = _unseen_keys(scores_shape, keys.shape[1], mask, attn_bias, is_causal)
        keys, values = mask_fill(keys, unseen, 0), mask_fill(values, unseen, 0)

    def general(*operands: Array) -> Array:
        return _in_float32(operands, scale, (*extras, prob), bool(is_causal), bool(quiet_softmax))

    is_plain = attn_bias is None and softcap is None and dropout_key is None and not quiet_softmax
    if not is_plain or not isinstance(scale, float):
        return general(queries, keys, values)
    backend, operands = kernels_of(current_backend()), (queries, keys, values)
    return kernels.fused_attention(backend, general, operands, mask, scale, bool(is_causal))


def cached_attention(
    query: Array, key: Array, value: Array, mask: Array, bias: Array | None, scale: float | None
) -> Array:
    """`attention` over a KV cache, whose hidden keys are finite. That spares each step a copy."""
    operands = floats("attention", query=query, key=key, value=value)
    extras = None if bias is None else upcast_op(bias), None, mask, None, 0.0
    return _in_float32(operands, scale or query.shape[3] ** -0.5, extras, False, False)


def _in_float32(
    operands: Sequence[Array], scale: ArrayLike, extras: Sequence[Any], causal: bool, quiet: bool
) -> Array:
    (query, key, value), dtype = map(upcast_op, operands), operands[0].dtype
    arrays = mul_scalar(query, scale), key, value, *extras[:-1], jnp.asarray(extras[-1])
    return cast(_attention(*arrays, causal=causal, quiet=quiet, dtype=dtype), dtype)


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


def _unseen_keys(
    shape: Shape, key_heads: int, mask: Array | None, bias: Array | None, is_causal: bool
) -> Array:
    """Mark the keys that are hidden from every query, as `[batch, kv_heads, seq_k, 1]` or less."""
    masks = [x for x in (mask, None if bias is None else bias == -math.inf) if x is not None]
    hidden, (_, heads, queries, keys) = functools.reduce(jnp.logical_or, masks), shape
    if is_causal and hidden.shape[2] != 1:  # Otherwise the last query decides, which has no future.
        hidden |= ~jnp.tri(queries, keys, keys - queries, bool)[None, None]
    unseen = hidden.all(2)
    if unseen.shape[1] != 1:
        batch, _, columns = unseen.shape
        unseen = unseen.reshape(batch, key_heads, heads // key_heads, columns).all(2)
    return unseen[..., None]


def _attention_forward(
    backend: Backend, *arrays: Any, causal: bool, quiet: bool, dtype: DTypeLike
) -> tuple[Array, tuple[AttentionInputs, AttentionOutputs]]:
    inputs = AttentionInputs._make([*arrays, None, None])
    rows, keys = inputs.query.shape[:3], inputs.key.shape[2]
    if causal:
        inputs = inputs._replace(
            last_key=jnp.arange(keys - rows[2], keys).reshape(1, 1, rows[2], 1)
        )
    if inputs.dropout_key is not None:
        inputs = inputs._replace(row=lax.iota(jnp.uint32, math.prod(rows)).reshape(*rows, 1))
    attended = kernels.attention_fwd(backend, inputs, quiet, dtype)
    return attended.y, (inputs, attended)


def _attention_backward(
    backend: Backend,
    saved: tuple[AttentionInputs, AttentionOutputs],
    dy: Array,
    causal: bool,
    quiet: bool,
    dtype: DTypeLike,
) -> tuple[Array | None, ...]:
    return *kernels.attention_bwd(backend, *saved, dy, dtype), None, None, None


_attention = Primitive("attention", _attention_forward, _attention_backward)
