"""BatchNorm whose sums take one pass over the images, forward and backward."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.blocks import is_static

_Moments = tuple[Array, Array, Array]  # A count, a mean, and the sum of squares around it.


def supports_fwd(x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Any, axis: int) -> bool:
    return is_static(x) and axis % x.ndim == x.ndim - 1


def supports_bwd(x: Array, gamma: Array, mean: Array, *rest: Any) -> bool:
    return supports_fwd(x, gamma, mean, *rest[:3])


def _merged(a: _Moments, b: _Moments) -> _Moments:
    """Chan's update, which keeps its digits under a large mean, unlike E[x²] - E[x]²."""
    count, gap = a[0] + b[0], b[1] - a[1]
    step = gap * (b[0] / jnp.maximum(count, 1))
    return count, a[1] + step, a[2] + b[2] + gap * (step * a[0])


def _is_real(x: Array, rows: Array | None) -> Array:
    flags = jnp.ones(len(x), bool) if rows is None else rows
    return lax.broadcast_in_dim(flags, x.shape, (0,))


def fwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    beta: Array,
    epsilon: Array,
    rows: Array | None,
    axis: int,
) -> tuple[Array, Array, Array]:
    wide, is_real = upcast(x), _is_real(x, rows)
    singles = is_real.astype(wide.dtype), jnp.where(is_real, wide, 0), jnp.zeros_like(wide)
    none = (wide.dtype.type(0),) * 3
    count, mean, squares = lax.reduce(singles, none, _merged, range(x.ndim - 1))
    variance = squares / jnp.maximum(count, 1)
    y = (wide - mean) * (gamma * lax.rsqrt(variance + epsilon)) + beta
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
    (dy, dmean, dvariance), is_real = cotangents, _is_real(x, rows)
    dy, scale = upcast(dy), gamma * inverse_std
    centered = x - lax.optimization_barrier(mean)  # Or the forward pass's would be kept.
    real_rows = len(x) if rows is None else jnp.maximum(rows.sum(), 1)
    count = jnp.asarray(real_rows, dy.dtype) * (x[0].size // x.shape[-1])
    terms = dy, dy * centered, jnp.where(is_real, centered, 0)
    dbeta, products, drift = lax.reduce(
        terms, (dy.dtype.type(0),) * 3, lambda a, b: tuple(map(lax.add, a, b)), range(x.ndim - 1)
    )
    dgamma = (products - dbeta / count * drift) * inverse_std  # The drift is the mean's rounding.
    dspread = -0.5 * dgamma * scale * inverse_std
    by_mean, by_variance = (dmean - dbeta * scale) / count, 2 * (dvariance + dspread) / count
    dx = dy * scale + jnp.where(is_real, by_mean + centered * by_variance, 0)
    return dx.astype(x.dtype), dgamma.astype(x.dtype), dbeta.astype(x.dtype), dspread.sum()
