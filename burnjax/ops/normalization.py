"""Normalization over the batch. The rules compute with channels last, in at least float32."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import as_array, describe, widen
from burnjax.ops.arguments import check_channels, check_rank, check_vector, floats, scalar
from burnjax.ops.layout import channel_sum, channels_first, channels_last
from burnjax.ops.primitive import Primitive


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    epsilon: ArrayLike = 1e-5,
    *,
    rows: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """Normalize `[batch, channels, ...]` by each channel's statistics over the batch.

    Only the rows where the bool vector `rows` is true count. Returns the result, and the mean and
    biased variance as `[channels]` in at least float32.
    """
    inputs, scale, shift = _operands(x, gamma, beta)
    if rows is not None:
        rows = as_array(rows, "The rows of batch_norm")
        if rows.dtype != bool or rows.shape != inputs.shape[:1]:
            raise ValueError(
                f"batch_norm got rows of {describe(rows)}, but expected bool[{len(inputs)}]: one "
                f"flag for each row of the input of shape {inputs.shape}. Keep the batch on dim 0."
            )
    return _batch_norm(
        inputs, scale, shift, scalar("batch_norm", "epsilon", epsilon, 0, math.inf), rows
    )


def batch_norm_inference(
    x: ArrayLike, gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    """Normalize `[batch, channels, ...]` by statistics that are given."""
    inputs, scale, shift = _operands(x, gamma, beta)
    scale = widen(scale) * lax.rsqrt(widen(variance) + epsilon)
    return _rescale(inputs, mean.astype(scale.dtype), scale, shift.astype(scale.dtype))


def _operands(x: ArrayLike, gamma: ArrayLike, beta: ArrayLike) -> list[Any]:
    inputs, scale, shift = floats("batch_norm", x=x, gamma=gamma, beta=beta)
    if inputs.ndim < 2:
        raise ValueError(
            f"batch_norm got input of shape {inputs.shape}, but expected (batch, channels, ...)."
        )
    check_rank("batch_norm", "gamma", scale, "channels")
    check_channels("batch_norm", inputs, len(scale), "gamma")
    check_vector("batch_norm", "beta", shift, len(scale), "a channel")
    return [inputs, scale, shift]


def _centred(x: Array, mean: Array) -> Array:
    return widen(channels_last(x)) - _per_channel(mean, x)


def _per_channel(vector: Array, x: Array) -> Array:
    return lax.expand_dims(vector, range(x.ndim - 1))


def _real_rows(x: Array, rows: Array | None) -> Array:
    """Zero the padding. Multiplying by the mask would let a NaN there through."""
    return x if rows is None else jnp.where(lax.expand_dims(rows, range(1, x.ndim)), x, 0)


class _Saved(NamedTuple):
    """The only large residual is the input. The backward pass centres it again."""

    x: Array
    gamma: Array
    mean: Array
    inverse_std: Array
    cells: Array  # How many values each statistic counts.
    rows: Array | None


def _batch_norm_forward(
    backend: Backend, x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Array | None
) -> tuple[tuple[Array, Array, Array], _Saved]:
    values = widen(channels_last(x))
    real_rows = jnp.asarray(x.shape[0] if rows is None else rows.sum(), values.dtype)
    cells = jnp.maximum(real_rows * math.prod(x.shape[2:]), 1)
    mean = channel_sum(backend, _real_rows(values, rows)) / cells
    # Two passes: E[x²] - E[x]² loses every digit when the mean is large.
    centred = _centred(x, mean)
    variance = channel_sum(backend, jnp.square(_real_rows(centred, rows))) / cells
    inverse_std = lax.rsqrt(variance + lax.stop_gradient(epsilon).astype(values.dtype))
    y = centred * _per_channel(gamma * inverse_std, x) + _per_channel(beta, x)
    saved = _Saved(x, gamma, mean, inverse_std, cells, rows)
    return (channels_first(y.astype(x.dtype)), mean, variance), saved


def _batch_norm_backward(
    backend: Backend, saved: _Saved, cotangents: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array, None, None]:
    x, gamma, mean, inverse_std, cells, rows = saved
    dy, dmean, dvariance = cotangents
    dy, centred, scale = widen(channels_last(dy)), _centred(x, mean), gamma * inverse_std

    dbeta = channel_sum(backend, dy)
    dgamma = channel_sum(backend, dy * centred) * inverse_std
    dmean = dmean - dbeta * scale
    dvariance = dvariance - 0.5 * dgamma * scale * inverse_std
    # A real row also acts through the mean (by 1 / n) and the variance (by 2 (x - mean) / n).
    indirect = _per_channel(dmean / cells, x) + centred * _per_channel(2 * dvariance / cells, x)
    dx = dy * _per_channel(scale, x) + _real_rows(indirect, rows)
    dtype = x.dtype
    return channels_first(dx.astype(dtype)), dgamma.astype(dtype), dbeta.astype(dtype), None, None


_batch_norm = Primitive("batch_norm", _batch_norm_forward, _batch_norm_backward)


def _rescale_forward(
    backend: Backend, x: Array, mean: Array, scale: Array, shift: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    y = _centred(x, mean) * _per_channel(scale, x) + _per_channel(shift, x)
    return channels_first(y.astype(x.dtype)), (x, mean, scale)


def _rescale_backward(
    backend: Backend, saved: tuple[Array, Array, Array], dy: Array
) -> tuple[Array, Array, Array, Array]:
    x, mean, scale = saved
    dy = channels_last(dy).astype(scale.dtype)
    dx = channels_first((dy * _per_channel(scale, x)).astype(x.dtype))
    dshift = channel_sum(backend, dy)
    return dx, -dshift * scale, channel_sum(backend, dy * _centred(x, mean)), dshift


_rescale = Primitive("rescale", _rescale_forward, _rescale_backward)
