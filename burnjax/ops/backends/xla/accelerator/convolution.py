"""Convolutions, with gradients in the forms that XLA gives to cuDNN's backward calls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static, over_rows
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Windows


def is_grouped(x: Array, weight: Array, windows: Windows, groups: int) -> bool:
    return groups > 1


def _by_shard(
    backend: Backend, groups: int, kernel: Callable[..., Any], batched: list[Array], *shared: Array
) -> Any:
    """XLA would gather a sharded batch for a convolution with groups."""
    if groups == 1 or not is_static(*batched):
        return kernel(*batched, *shared)
    return over_rows(backend, kernel, batched, shared, max_rows=len(batched[0]))


def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    def rows(x: Array, weight: Array) -> tuple[Array, None]:
        return kernels.conv.plain(backend, x, weight, windows, groups), None

    y: Array = _by_shard(backend, groups, rows, [x], weight)[0]
    return y


def input_grad(
    backend: Backend, x: Shaped, weight: Array, windows: Windows, groups: int, dy: Array
) -> Array:
    def rows(dy: Array, weight: Array) -> tuple[Array, None]:
        def conv(x: Array) -> Array:
            return kernels.conv.plain(backend, x, weight, windows, groups)

        like = jnp.zeros_like(dy, shape=(dy.shape[0], *x.shape[1:]))
        return jax.linear_transpose(conv, like)(dy)[0], None

    # Or the forward pass would keep its copy in cuDNN's layout. A 16-bit weight is a copy anyway.
    if weight.dtype.itemsize > 2:
        weight, _ = lax.optimization_barrier((weight, dy))
    dx: Array = _by_shard(backend, groups, rows, [dy], weight)[0]
    return dx


def weight_grad(
    backend: Backend, x: Array, weight: Shaped, windows: Windows, groups: int, dy: Array
) -> Array:
    def total(x: Array, dy: Array) -> tuple[None, Array]:
        def conv(weight: Array) -> Array:
            return kernels.conv.plain(backend, x, weight, windows, groups)

        return None, jax.linear_transpose(conv, jnp.zeros_like(dy, shape=weight.shape))(dy)[0]

    # Left in cuDNN's layout, it would draw the optimizer's state into that too, and back.
    flat: Array = lax.optimization_barrier(_by_shard(backend, groups, total, [x, dy])[1].ravel())
    return flat.reshape(weight.shape)
