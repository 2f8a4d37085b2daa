"""BatchNorm, LayerNorm and RMSNorm, and the sum by channel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.native.library import call, can_run


def supports_batch_norm_fwd(
    x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Array | None, axis: int
) -> bool:
    return axis % x.ndim == x.ndim - 1 and can_run(x, gamma, beta, epsilon)


def batch_norm_fwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    beta: Array,
    epsilon: Array,
    rows: Array | None,
    axis: int,
) -> tuple[Array, Array, Array]:
    stats = [jax.ShapeDtypeStruct(gamma.shape, jnp.float32)] * 3
    mean, rounding, variance = call("batch_norm_stats", [x, rows], stats, as_stored=[0])
    scale = gamma / jnp.sqrt(variance + epsilon)
    return ((upcast(x) - mean - rounding) * scale + beta).astype(x.dtype), mean, variance


def supports_batch_norm_bwd(x: Array, gamma: Array, *rest: Any) -> bool:
    mean, inverse_std, _, axis, cotangents = rest
    return axis % x.ndim == x.ndim - 1 and can_run(x, gamma, mean, inverse_std, *cotangents)


def batch_norm_bwd(
    backend: Backend,
    x: Array,
    gamma: Array,
    mean: Array,
    inverse_std: Array,
    rows: Array | None,
    axis: int,
    cotangents: tuple[Array, Array, Array],
    used: Any = (True,),
) -> tuple[Array, ...]:
    inputs = [x, rows, gamma, mean, inverse_std, *cotangents]
    is_narrow = x.dtype == cotangents[0].dtype == jnp.bfloat16
    like_x = jax.ShapeDtypeStruct(x.shape, jnp.bfloat16 if is_narrow else jnp.float32)
    shapes: list[Any] = [like_x if used[0] else None, gamma.shape, gamma.shape, ()]
    in_place = {5: 0} if used[0] else None
    dx, *grads, depsilon = call("batch_norm_bwd", inputs, shapes, (), in_place, as_stored=[0, 5])
    return dx.astype(x.dtype), *(each.astype(gamma.dtype) for each in grads), depsilon


def is_channel_sum_faster(x: Array) -> bool:
    """It also keeps its bits on any number of threads, which a large sum in XLA does not."""
    return x.size >= 2**14


def channel_sum(backend: Backend, x: Array) -> Array:
    return call("channel_sum", [x], [x.shape[-1:]], as_stored=[0])[0]


def supports_layer_norm_fwd(
    x: Array, gamma: Array | None, beta: Array | None, epsilon: Array, center: bool
) -> bool:
    return can_run(x, gamma, beta, epsilon)


def layer_norm_fwd(
    backend: Backend,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    epsilon: Array,
    center: bool,
    used: Any = None,
) -> tuple[Array, tuple[Array, ...]]:
    shapes = [x.shape, x.shape if not used or used[1][0] else None, (*x.shape[:-1], 1)]
    y, *saved = call("layer_norm_fwd", [upcast(x), gamma, beta, epsilon], shapes, [center])
    return y.astype(x.dtype), tuple(saved)


def supports_layer_norm_bwd(
    saved: tuple[Array, ...], gamma: Array | None, dy: Array, center: bool
) -> bool:
    return len(saved) == 2 and can_run(*saved, gamma, dy)


def layer_norm_bwd(
    backend: Backend,
    saved: tuple[Array, ...],
    gamma: Array | None,
    dy: Array,
    center: bool,
    used: Any = (True,) * 4,
) -> tuple[Array, ...]:
    vector = dy.shape[-1:] if used[1] or used[2] else None
    shapes = [dy.shape, vector, vector, ()]
    *grads, depsilon = call("layer_norm_bwd", [*saved, gamma, dy], shapes, [center])
    return *(each.astype(dy.dtype) for each in grads), depsilon
