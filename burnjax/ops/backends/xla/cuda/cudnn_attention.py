"""cuDNN's flash attention, for 16-bit inputs.

It is not asked for dropout, whose seed it fixes at compile time, so that every step would drop the
same weights. Nor for a bias, which it would round to 16 bits.

JAX offers cuDNN's backward pass only as the pullback of its forward pass. So `bwd` repeats the call
that `fwd` made, and XLA merges the two wherever they are in one program.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.cuda import card
from burnjax.ops.base.kernels.attention import (
    AttentionGrads,
    AttentionInputs,
    AttentionOutputs,
)

_MAX_BROADCAST_MASK_SIZE = 2**26
_MAX_KEYS_FOR_EACH_QUERY = 4  # In a prefill. cuDNN also reads the empty part of a KV cache.


def fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    y, pullback = _with_pullback(inputs)
    # JAX would round the log-sum-exp that it returns. The exact one is its float32 residual.
    (logsumexp,) = (x for x in jax.tree.leaves(pullback) if x.dtype == jnp.float32 and x.ndim == 3)
    row_max = logsumexp[:, :, : y.shape[2], None]
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    return AttentionOutputs(y, row_max, jnp.ones_like(row_max))


def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    return AttentionGrads._make([*_with_pullback(inputs)[1](dy), None, None])


def _with_pullback(inputs: AttentionInputs) -> Any:
    (mask, causal), scale = _mask_and_causal(inputs), inputs.options.scale
    window = inputs.options.window if causal else None
    attend = functools.partial(_attention, mask=mask, scale=scale, causal=causal, window=window)
    return jax.vjp(attend, inputs.query, inputs.key, inputs.value)


def _mask_and_causal(inputs: AttentionInputs) -> tuple[Array | None, bool]:
    """Of all ranges cuDNN takes only a causal mask, aligned at the top left, and its window."""
    options = inputs.options
    is_askew = options.is_causal and inputs.query.shape[2] != inputs.key.shape[2]
    has_other_window = options.window and not (options.is_causal and inputs.mask is None)
    if options.has_own_ranges or has_other_window or is_askew:
        return inputs.hidden, False
    return inputs.mask, options.is_causal


@functools.partial(jax.jit, static_argnames=("scale", "causal", "window"))
def _attention(
    *operands: Array, mask: Array | None, scale: float, causal: bool, window: int | None
) -> Array:
    query, key, value = (x.swapaxes(1, 2) for x in operands)
    queries, (batch, keys) = query.shape[1], key.shape[:2]
    lengths, visible, sees_a_key = None, None, None
    if mask is None:
        lengths = jnp.full(batch, keys, jnp.int32) if keys % 2 and not causal else None
    elif _is_padding(mask, causal):
        # cuDNN takes padding as lengths, so the real keys move to the front. A row with none
        # keeps one.
        hidden = jnp.broadcast_to(mask[:, 0, 0], (batch, keys))
        order = jnp.argsort(hidden, 1, stable=True)
        key, value = _permuted(key, order), _permuted(value, order)
        lengths, sees_a_key = (
            jnp.maximum((~hidden).sum(1, jnp.int32), 1),
            ~mask.all(3, keepdims=True),
        )
    else:
        visible = jnp.broadcast_to(~mask, (*mask.shape[:2], queries, keys))
        seen = visible & jnp.tri(queries, dtype=bool)[None, None] if causal else visible
        visible, sees_a_key = _even(_even(visible, 2), 3), seen.any(3, keepdims=True)
    y = jax.nn.dot_product_attention(
        _even(query, 1),
        _even(key, 1),
        _even(value, 1),
        mask=visible,
        key_value_seq_lengths=lengths,
        scale=scale,
        is_causal=causal,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )[:, :queries].swapaxes(1, 2)
    return y if sees_a_key is None else jnp.where(sees_a_key, y, 0)


@jax.vmap
def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="clip")


def _even(x: Array, dim: int) -> Array:
    """JAX refuses cuDNN's gradient for an odd length."""
    return jnp.pad(x, [(0, x.shape[dim] % 2 * (at == dim)) for at in range(x.ndim)])


def _is_padding(mask: Array, causal: bool) -> bool:
    return not causal and mask.shape[1:3] == (1, 1)


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    query, key, value = inputs.query, inputs.key, inputs.value
    queries, keys = query.shape[2], key.shape[2]
    if (
        query.dtype not in (jnp.bfloat16, jnp.float16)
        or inputs.options.quiet
        or any(x is not None for x in (inputs.bias, inputs.softcap, inputs.dropout_key))
        or not is_static(query, key, value)
        or 1 in (queries, keys)
        or key.shape != value.shape
        or not _has_a_recent_gpu()
    ):
        return False
    mask, causal = _mask_and_causal(inputs)
    if mask is not None and not _is_padding(mask, causal):
        given = 0 if inputs.mask is None else inputs.mask.size
        if len(mask) * mask.shape[1] * queries * keys > max(given, _MAX_BROADCAST_MASK_SIZE):
            return False  # Memory must stay linear.
    try:  # JAX raises while tracing if cuDNN is absent, or cannot train with these sizes.
        jax.eval_shape(lambda inputs: _with_pullback(inputs)[0], inputs)
    except (RuntimeError, ValueError):
        return False
    return True


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    """Than the Triton kernels, which skip the keys outside the ranges and need no mask for them."""
    mask, causal = _mask_and_causal(inputs)
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    if mask is None or _is_padding(mask, causal):
        return True
    is_prefill = inputs.options.has_own_ranges and queries < keys
    is_dense = inputs.mask is not None and inputs.mask.shape[2] > 1
    return (
        keys <= _MAX_KEYS_FOR_EACH_QUERY * queries
        if is_prefill
        else mask is inputs.mask and is_dense
    )


def _has_a_recent_gpu() -> bool:
    return not isinstance(found := card.find(), str) and found.device is not None
