"""Pools along one axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for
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


def _first_winner(x: Array, axis: int, window: Window) -> Array:
    """Find each maximum: its tap in a small window, and its position in `x` in a large one.

    XLA may compute `x` twice and round it differently, so no tap need equal the pooled value.
    """
    if window.size > MAX_UNROLLED_TAPS:
        return window_argmax(x, axis, window)
    best, *taps = window.taps(pad_dim(x, axis, -jnp.inf, window.before, window.after), axis)
    winner = jnp.zeros_like(best, np.min_scalar_type(window.size))
    for index, tap in enumerate(taps, start=1):
        stays = (best >= tap) | jnp.isnan(best)
        best, winner = jnp.where(stays, best, tap), jnp.where(stays, winner, index)
    return winner


@shortcut_for(window_max)
@Kernel
def window_max_fwd(backend: Backend, x: Array, axis: int, window: Window) -> tuple[Array, Array]:
    """`window_max`, and the winners that `window_max_bwd` takes."""
    return window_max(backend, x, axis, window), _first_winner(x, axis, window)


def _spread(shares: Array, axis: int, window: Window, length: int) -> Array:
    """Add each tap's share of each window to the cell under that tap.

    `shares` has the windows along `axis`, and their taps along the next dim.
    """
    count = shares.shape[axis]
    if window.size == window.stride and window.dilation == 1:  # The windows tile the input.
        tiled = lax.collapse(shares, axis, axis + 2)
        return pad_dim(tiled, axis, 0, -window.before, length + window.before - count * window.size)
    reach = (count - 1) * window.stride + 1
    starts = range(-window.before, window.span - window.before, window.dilation)
    placed = [
        pad_dim(share, axis, 0, start, length - start - reach, gaps=window.stride - 1)
        for start, share in zip(starts, jnp.unstack(shares, axis=axis + 1), strict=True)
    ]
    return functools.reduce(jnp.add, placed)


def _for_each_tap(x: Array, axis: int, window: Window) -> Array:
    return jnp.repeat(jnp.expand_dims(x, axis + 1), window.size, axis + 1)


@Kernel
def window_max_bwd(
    backend: Backend, dy: Array, winners: Array, axis: int, window: Window, length: int
) -> Array:
    """Add each window's cotangent to the cell that held its maximum, of `length` along `axis`.

    A winner is a tap's number in a window of up to 8 taps, and else a position along `axis`.
    """
    if window.size <= MAX_UNROLLED_TAPS:
        winner = _for_each_tap(winners, axis, window)
        won = winner == lax.broadcasted_iota(winner.dtype, winner.shape, axis + 1)
        return _spread(jnp.where(won, _for_each_tap(dy, axis, window), 0), axis, window, length)

    # Mapped over the other dims, so that a sharded batch stays where it is.
    @functools.partial(jnp.vectorize, signature="(windows),(windows)->(cells)")
    def scattered(dy: Array, winners: Array) -> Array:
        return jnp.zeros(length, dy.dtype).at[winners].add(dy, mode="drop")

    dx = scattered(*(jnp.moveaxis(x, axis, -1) for x in (upcast(dy), winners)))
    return jnp.moveaxis(dx, -1, axis).astype(dy.dtype)


@Kernel
def window_sum(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    """The sum of each window along `axis`."""
    return jnp.asarray(_reduce(x, axis, window, 0.0, lax.add))
