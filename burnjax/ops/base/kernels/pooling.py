"""Pools along one axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.windows import MAX_UNROLLED_TAPS, Window, pad_dim

NO_CELL = 2**31 - 1  # The position of the maximum of a window that holds only padding.


def _reduce(x: Any, axis: int, window: Window, start: Any, combine: Callable[..., Any]) -> Any:
    """Reduce each window of an array, or of a tuple of arrays."""

    def only_here(value: Any, elsewhere: Any) -> list[Any]:
        return [value if dim == axis else elsewhere for dim in range(jax.tree.leaves(x)[0].ndim)]

    padding = only_here((window.before, window.after), (0, 0))
    sizes, strides, dilations = (
        only_here(each, 1) for each in (window.size, window.stride, window.dilation)
    )
    return lax.reduce_window(x, start, combine, sizes, strides, padding, window_dilation=dilations)


def window_argmax(x: Array, axis: int, window: Window) -> Array:
    """The position along `axis` of each window's first maximum, or of its first NaN."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        beats, loses = (
            (p > q) | (jnp.isnan(p) & ~jnp.isnan(q)) for p, q in ((a[0], b[0]), (b[0], a[0]))
        )
        stays = beats | (~loses & (a[1] < b[1]))
        return jnp.where(stays, a[0], b[0]), jnp.where(stays, a[1], b[1])

    cells = lax.stop_gradient(x), lax.broadcasted_iota(jnp.int32, x.shape, axis)
    start = x.dtype.type(-jnp.inf), np.int32(NO_CELL)
    positions: Array = _reduce(cells, axis, window, start, better)[1]
    return positions


@Kernel
def window_max(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    """The maximum of each window along `axis`."""
    if window.dilation == 1:
        return jnp.asarray(_reduce(x, axis, window, -jnp.inf, lax.max))
    # JAX cannot differentiate a dilated reduce_window.
    if window.size <= MAX_UNROLLED_TAPS:
        return running_max(x, axis, window)
    return jnp.take_along_axis(x, window_argmax(x, axis, window), axis, fill_value=-jnp.inf)


def running_max(x: Array, axis: int, window: Window) -> Array:
    taps = window.taps(pad_dim(x, axis, -jnp.inf, window.before, window.after), axis)
    return functools.reduce(
        lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps
    )


@Kernel
def window_sum(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    """The sum of each window along `axis`."""
    return jnp.asarray(_reduce(x, axis, window, 0.0, lax.add))
