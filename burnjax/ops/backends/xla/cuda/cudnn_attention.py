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
    return _attention(operands, mask, scale=scale, causal=causal)


@functools.partial(jax.jit, static_argnames=("scale", "causal"))
def _attention(operands: _Operands, mask: Array | None, *, scale: float, causal: bool) -> Array:
    query, key, value = (x.swapaxes(1, 2) for x in operands)
    attend = functools.partial(
        jax.nn.dot_product_attention, query, scale=scale, is_causal=causal, implementation="cudnn"
    )
    if mask is None:
        return attend(key, value).swapaxes(1, 2)
    if _is_padding(mask, causal):
        # cuDNN takes padding as lengths, so the real keys move to the front. A row with none
        # keeps one, whose value is zero.
        hidden = jnp.broadcast_to(mask[:, 0, 0], key.shape[:2])
        order = jnp.argsort(hidden, 1, stable=True)
        take = jax.vmap(lambda x, order: x.at[order].get(unique_indices=True, mode="clip"))
        lengths = jnp.maximum((~hidden).sum(1, jnp.int32), 1)
        y = attend(take(key, order), take(value, order), key_value_seq_lengths=lengths)
        return y.swapaxes(1, 2)
    pairs = query.shape[1], key.shape[1]
    visible = jnp.broadcast_to(~mask, (*mask.shape[:2], *pairs))
    sees_a_key = (visible & jnp.tri(*pairs, dtype=bool)[None, None] if causal else visible).any(3)
    return jnp.where(sees_a_key[..., None], attend(key, value, mask=visible).swapaxes(1, 2), 0)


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
