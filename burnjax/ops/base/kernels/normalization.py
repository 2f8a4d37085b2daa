"""The norms. They compute in at least float32, which is the dtype of their statistics."""

import math

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.general import delay, run_formula
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.namespace import JAX_NAMESPACE, Namespace, XpArray


def _upcast_all(*arrays: Array | None) -> list[Array | None]:
    return [None if x is None else upcast(x) for x in arrays]


def _layer_norm(
    xp: Namespace, x: XpArray, gamma: XpArray, beta: XpArray, epsilon: XpArray, center: bool
) -> tuple[XpArray, XpArray, XpArray]:
    # Two passes: E[x²] - E[x]² loses every digit when the mean is large.
    if center:
        x = x - x[..., :1]  # Or gamma's gradient would add up the rounding error of a large mean.
        x = x - xp.sum(x, axis=-1, keepdims=True) / x.shape[-1]
    inverse_std = 1 / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + epsilon)
    x_hat = x * inverse_std
    y = x_hat if gamma is None else x_hat * gamma
    return y if beta is None else y + beta, x_hat, inverse_std


@Kernel
def layer_norm_fwd(
    backend: Backend,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    epsilon: Array,
    center: bool,
) -> tuple[Array, tuple[Array, ...]]:
    """Normalize the last dim, which without `center` is RMSNorm. GroupNorm uses it too.

    Also return whatever `layer_norm_bwd` of the same backend needs.
    """
    y, *saved = run_formula(
        backend, _layer_norm, *_upcast_all(x, gamma, beta), epsilon, center=center
    )
    return y.astype(x.dtype), tuple(saved)


def _layer_norm_rule(
    xp: Namespace, dy: XpArray, gamma: XpArray, x_hat: XpArray, inverse_std: XpArray, center: bool
) -> tuple[XpArray, XpArray, XpArray, XpArray]:
    # dx = (dx̂ - mean(dx̂) - x̂ mean(dx̂ x̂)) / std
    dx_hat, rows = dy if gamma is None else dy * gamma, tuple(range(dy.ndim))
    indirect = x_hat * xp.sum(dx_hat * x_hat, axis=-1, keepdims=True)
    indirect = indirect + xp.sum(dx_hat, axis=-1, keepdims=True) if center else indirect
    dx = (dx_hat - indirect / dy.shape[-1]) * inverse_std
    dgamma, dbeta = (xp.sum(each[None], axis=rows) for each in (dy * x_hat, dy))
    return dx, dgamma, dbeta, xp.sum(-0.5 * dx_hat * x_hat * inverse_std**2)


@Kernel
def layer_norm_bwd(
    backend: Backend, saved: tuple[Array, ...], gamma: Array | None, dy: Array, center: bool
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `layer_norm_fwd` for `x`, `gamma`, `beta` and `epsilon`."""
    dx, dgamma, dbeta, depsilon = run_formula(
        backend, _layer_norm_rule, *_upcast_all(dy, gamma), *saved, center=center
    )
    return dx.astype(dy.dtype), dgamma.astype(dy.dtype), dbeta.astype(dy.dtype), depsilon


def _other_axes(x: XpArray, axis: int) -> tuple[int, ...]:
    return tuple(dim for dim in range(x.ndim) if dim != axis % x.ndim)


def _along(xp: Namespace, vector: XpArray, x: XpArray, axis: int) -> XpArray:
    """Give a vector the trailing dims with which it broadcasts along that axis of `x`."""
    return xp.reshape(vector, (vector.shape[0], *[1] * (x.ndim - 1 - axis % x.ndim)))


def _real_rows(xp: Namespace, x: XpArray, rows: XpArray) -> XpArray:
    """Zero the padding. Multiplying by the mask would let a NaN there through."""
    return x if rows is None else xp.where(_along(xp, rows, x, 0), x, 0)


def values_per_channel(x: Array, rows: Array | None, axis: int) -> Array:
    """How many values each statistic counts."""
    real_rows = jnp.asarray(x.shape[0] if rows is None else rows.sum(), upcast(x).dtype)
    return jnp.maximum(real_rows * math.prod(x.shape[dim] for dim in _other_axes(x, axis)[1:]), 1)


def _batch_norm(
    xp: Namespace,
    x: XpArray,
    gamma: XpArray,
    beta: XpArray,
    epsilon: XpArray,
    count: XpArray,
    rows: XpArray,
    axis: int,
) -> tuple[XpArray, XpArray, XpArray]:
    mean = xp.sum(_real_rows(xp, x, rows), axis=_other_axes(x, axis)) / count
    centered = x - _along(xp, mean, x, axis)
    variance = xp.sum(xp.square(_real_rows(xp, centered, rows)), axis=_other_axes(x, axis)) / count
    scale = gamma / xp.sqrt(variance + epsilon)
    return centered * _along(xp, scale, x, axis) + _along(xp, beta, x, axis), mean, variance


@Kernel
def batch_norm_fwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    beta: Array,
    epsilon: Array,
    rows: Array | None,
    axis: int,
) -> tuple[Array, Array, Array]:
    """Normalize each channel of `axis` over the real rows. Also return its mean and variance."""
    arrays = *_upcast_all(x, gamma, beta), epsilon, values_per_channel(x, rows, axis), rows
    y, mean, variance = run_formula(backend, _batch_norm, *arrays, axis=axis)
    return y.astype(x.dtype), mean, variance


@Kernel
def batch_norm_bwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    mean: Array,
    inverse_std: Array,
    rows: Array | None,
    axis: int,
    cotangents: tuple[Array, Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `batch_norm_fwd` for `x`, `gamma`, `beta` and `epsilon`."""

    def along(vector: Array) -> Array:
        return jnp.asarray(_along(JAX_NAMESPACE, vector, x, axis))

    dy, dmean, dvariance = cotangents
    dy, scale, count = upcast(dy), gamma * inverse_std, values_per_channel(x, rows, axis)
    dbeta = dy.sum(_other_axes(x, axis))
    centered = x - along(delay(backend, mean, dbeta))  # Or the forward pass's would be kept.
    # The real rows of `centered` sum to 0, so taking dy's mean from them changes nothing, except
    # that the rounding error of a large `mean` is not multiplied by Σ dy.
    dy_mean = _real_rows(JAX_NAMESPACE, jnp.broadcast_to(along(dbeta / count), x.shape), rows)
    dgamma = ((dy - dy_mean) * centered).sum(_other_axes(x, axis)) * inverse_std
    dspread = -0.5 * dgamma * scale * inverse_std  # With respect to variance + epsilon.
    # A real row also acts through the mean (by 1 / n) and the variance (by 2 (x - mean) / n).
    by_mean, by_variance = (dmean - dbeta * scale) / count, 2 * (dvariance + dspread) / count
    indirect = along(by_mean) + centered * along(by_variance)
    dx = dy * along(scale) + _real_rows(JAX_NAMESPACE, indirect, rows)
    return dx.astype(x.dtype), dgamma.astype(gamma.dtype), dbeta.astype(gamma.dtype), dspread.sum()
