"""Pools along one axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.windows import Window, pad_dim


def _reduce(
    x: Array, axis: int, window: Window, start: float, combine: Callable[..., Any]
) -> Array:
    def only_here(value: Any, elsewhere: Any) -> list[Any]:
        return [value if dim == axis else elsewhere for dim in range(x.ndim)]

    padding = only_here((window.before, window.after), (0, 0))
    sizes, strides = only_here(window.size, 1), only_here(window.stride, 1)
    reduced: Array = lax.reduce_window(x, start, combine, sizes, strides, padding)
    return reduced


@Kernel
def window_max(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    """The maximum of each window along `axis`."""
    if window.dilation == 1:
        return _reduce(x, axis, window, -jnp.inf, lax.max)
    return running_max(x, axis, window)  # JAX cannot differentiate a dilated reduce_window.


def running_max(x: Array, axis: int, window: Window) -> Array:
    taps = window.taps(pad_dim(x, axis, -jnp.inf, window.before, window.after), axis)
    return functools.reduce(
        lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps
    )


@Kernel
def window_sum(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    """The sum of each window along `axis`."""
    return _reduce(x, axis, window, 0.0, lax.add)
