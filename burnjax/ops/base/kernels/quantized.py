"""Products with a quantized matrix: integers `[outputs, blocks, bytes]`, and a scale a block.

int8 holds one value a byte. uint8 holds two of four bits, in two's complement: a block's first half
is in the low bits, and its second half in the high bits.
"""

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base.kernels.general import delay, matmul, matmul_nt
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for


def unpacked(data: Array) -> Array:
    """Return `[..., blocks, block]` as int8."""
    if data.dtype == jnp.int8:
        return data
    signed = lax.bitcast_convert_type(data, jnp.int8)
    return jnp.concatenate([(signed << 4) >> 4, signed >> 4], -1)


def quantized_width(data: Array) -> int:
    """Return `blocks * block`."""
    return data.shape[-2] * data.shape[-1] * (1 if data.dtype == jnp.int8 else 2)


def dequantized(data: Array, scale: Array) -> Array:
    """Return `[..., blocks * block]` in the dtype of `scale`."""
    return lax.collapse(unpacked(data).astype(scale.dtype) * scale[..., None], scale.ndim - 1)


@shortcut_for(matmul)
@Kernel
def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array) -> Array:
    """`[m, k]` times the transpose of the quantized `[n, k]` gives `[m, n]`."""
    # Or else XLA may dequantize every layer at the start, and hold them all.
    return matmul_nt(backend, x, dequantized(data, delay(backend, scale, x)))


@shortcut_for(matmul, quantized_matmul)
@Kernel
def quantized_matmul_plus_low_rank(
    backend: Backend,
    x: Array,
    data: Array,
    scale: Array,
    u: Array | None,
    v: Array | None,
    is_transposed: bool,
) -> Array:
    """`x` times the quantized matrix or its transpose, plus `u @ v` unless those are None."""
    if is_transposed:
        y = quantized_matmul(backend, x, data, scale)
    else:
        y = matmul(backend, x, dequantized(data, delay(backend, scale, x)))
    return y if u is None or v is None else y + matmul(backend, u, v)
