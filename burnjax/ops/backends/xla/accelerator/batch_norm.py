"""BatchNorm whose sums take one pass over the images, forward and backward.

Under a large mean, the gradients are as exact as the input's own rounding allows.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.base.kernels.normalization import values_per_channel


def supports_fwd(x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Any, axis: int) -> bool:
    return is_static(x) and axis % x.ndim == x.ndim - 1


def supports_bwd(x: Array, gamma: Array, mean: Array, *rest: Any) -> bool:
    return supports_fwd(x, gamma, mean, *rest[:3])


def _real(x: Array, rows: Array | None) -> Array:
    return x if rows is None else jnp.where(lax.broadcast_in_dim(rows, x.shape, (0,)), x, 0)


def _sum(x: Array) -> Array:
    return x.sum(range(x.ndim - 1))


def channel_sums(x: Array, y: Array) -> tuple[Array, Array]:
    """One reduction, since XLA would finish each of two in a kernel of its own."""
    zeros, dims = (np.zeros((), x.dtype),) * 2, range(x.ndim - 1)
    both: tuple[Array, Array] = lax.reduce(
        (x, y), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), dims
    )
    return both


def fwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    beta: Array,
    epsilon: Array,
    rows: Array | None,
    axis: int,
) -> tuple[Array, Array, Array]:
    # Around a typical value, E[x²] - E[x]² keeps its digits however large the mean is.
    middles = x[:, *(side // 2 for side in x.shape[1:-1])]
    origin = lax.stop_gradient(upcast(middles[0 if rows is None else rows.argmax()]))
    origin = origin if rows is None else jnp.where(rows.any(), origin, 0)
    shifted, count = _real(x - origin, rows), values_per_channel(x, rows, axis)
    total, squares = channel_sums(shifted, shifted * shifted)
    offset = total / count
    variance = jnp.maximum(squares / count - offset * offset, 0)
    mean = origin + offset
    y = (x - mean) * (gamma * lax.rsqrt(variance + epsilon)) + beta
    return y.astype(x.dtype), mean, variance


def bwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    mean: Array,
    inverse_std: Array,
    rows: Array | None,
    axis: int,
    cotangents: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array, Array]:
    dy, dmean, dvariance = cotangents
    dy, scale, count = upcast(dy), gamma * inverse_std, values_per_channel(x, rows, axis)
    mean = lax.optimization_barrier(mean)  # Or XLA would keep the forward pass's `x - mean`.
    dbeta, dgamma = _sum(dy), _sum(dy * (x - mean)) * inverse_std
    dspread = -0.5 * dgamma * scale * inverse_std
    by_mean, by_variance = (dmean - dbeta * scale) / count, 2 * (dvariance + dspread) / count
    # Without `x - mean`, which XLA would write out for two kernels to read.
    dx = dy * scale + _real(x * by_variance + (by_mean - mean * by_variance), rows)
    return dx.astype(x.dtype), dgamma.astype(gamma.dtype), dbeta.astype(gamma.dtype), dspread.sum()
