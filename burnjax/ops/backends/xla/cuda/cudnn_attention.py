"""cuDNN's flash attention, for 16-bit inputs. Its gradient is cuDNN's own.

It is not asked for dropout, whose seed it fixes at compile time, so that every step would drop the
same weights. Nor for a bias, which it would round to 16 bits.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static

_Operands = tuple[Array, Array, Array]

_MIN_COMPUTE_CAPABILITY = 8.0
_MAX_BROADCAST_MASK_SIZE = 2**26


def run(
    backend: Backend,
    general: Callable[..., Array],
    operands: _Operands,
    mask: Array | None,
    scale: float,
    causal: bool,
) -> Array:
    y: Array = _attention(operands, mask, scale=scale, causal=causal)
    return y


@functools.partial(jax.jit, static_argnames=("scale", "causal"))
def _attention(operands: _Operands, mask: Array | None, *, scale: float, causal: bool) -> Array:
    query, key, value = (x.swapaxes(1, 2) for x in operands)
    queries, (batch, keys) = query.shape[1], key.shape[:2]
    lengths, visible, sees_a_key = None, None, None
    if mask is None:
        lengths = jnp.full(batch, keys, jnp.int32) if keys % 2 and not causal else None
    elif _is_padding(mask, causal):
        # cuDNN takes padding as lengths, so the real keys move to the front. A row with none
        # keeps one, whose value is zero.
        hidden = jnp.broadcast_to(mask[:, 0, 0], (batch, keys))
        order = jnp.argsort(hidden, 1, stable=True)
        key, value = _permuted(key, order), _permuted(value, order)
        lengths = jnp.maximum((~hidden).sum(1, jnp.int32), 1)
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


def supports(
    general: Callable[..., Array],
    operands: _Operands,
    mask: Array | None,
    scale: float,
    causal: bool,
) -> bool:
    query, key, value = operands
    queries, keys = query.shape[2], key.shape[2]
    if (
        query.dtype not in (jnp.bfloat16, jnp.float16)
        or not is_static(*operands)
        or 1 in (queries, keys)
        or key.shape != value.shape
        or (causal and queries != keys)  # cuDNN aligns its mask at the top left.
        or not _has_a_recent_gpu()
    ):
        return False
    if mask is not None and not _is_padding(mask, causal):
        size = mask.shape[0] * mask.shape[1] * queries * keys
        if size > max(mask.size, _MAX_BROADCAST_MASK_SIZE):  # Memory must stay linear.
            return False

    def forward(operands: _Operands, mask: Array | None) -> object:
        return jax.vjp(lambda x: _attention(x, mask, scale=scale, causal=causal), operands)[0]

    try:  # JAX raises while tracing if cuDNN is absent, or cannot train with these sizes.
        jax.eval_shape(forward, operands, mask)
    except (RuntimeError, ValueError):
        return False
    return True


def _has_a_recent_gpu() -> bool:
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
