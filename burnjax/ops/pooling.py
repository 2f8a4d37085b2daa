"""Pools. Each is separable, so one rule along one axis serves any number of dims."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from burnjax.core.backends import Backend
from burnjax.core.dtypes import widen
from burnjax.core.static import Static
from burnjax.ops.arguments import check_rank, floats
from burnjax.ops.layout import channels_first, channels_last
from burnjax.ops.primitive import Kernel, Primitive
from burnjax.ops.windows import Padding, PerDim, Window, Windows, make_windows, pad_dim, per_dim

_Size = Static[tuple[int, ...]]


def _images(op: str, x: ArrayLike) -> Array:
    images: Array = floats(op, x=x)[0]
    check_rank(op, "input", images, "batch", "channels", "height", "width")
    return images


def _with_overhang(window: Window, length: int, ceil_mode: bool) -> Window:
    """Pad the end so that a last, partial window counts."""
    overhang = -window.slack(length) % window.stride if ceil_mode else 0
    return dataclasses.replace(window, after=window.after + overhang)


def _reduce(
    x: Array, axis: int, window: Window, start: float, combine: Callable[..., Any]
) -> Array:
    def only_here(value: Any, elsewhere: Any) -> list[Any]:
        return [value if dim == axis else elsewhere for dim in range(x.ndim)]

    padding = only_here((window.before, window.after), (0, 0))
    sizes, strides = only_here(window.size, 1), only_here(window.stride, 1)
    reduced: Array = lax.reduce_window(x, start, combine, sizes, strides, padding)
    return reduced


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


def max_pool2d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> Array:
    """Take the maximum of each window of `[batch, channels, height, width]`.

    `stride` defaults to `kernel_size`. The gradient of a tie goes to its first cell.
    """
    images = _images("max_pool2d", x)
    size, stride = images.shape[2:], kernel_size if stride is None else stride
    windows = make_windows("max_pool2d", size, kernel_size, stride, padding, dilation, ceil_mode)
    padded = tuple(map(_with_overhang, windows, size, [ceil_mode] * len(size)))
    return _max_pool(images, windows=padded)


@Kernel
def window_max(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    if window.dilation == 1:
        return _reduce(x, axis, window, -jnp.inf, lax.max)
    return running_max(x, axis, window)  # JAX cannot differentiate a dilated reduce_window.


def running_max(x: Array, axis: int, window: Window) -> Array:
    taps = window.taps(pad_dim(x, axis, -jnp.inf, window.before, window.after), axis)
    return functools.reduce(
        lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps
    )


def _first_winner(x: Array, y: Array, axis: int, window: Window) -> Array:
    taps = window.taps(pad_dim(x, axis, -jnp.inf, window.before, window.after), axis)
    winner = jnp.zeros_like(y, np.min_scalar_type(window.size))
    for index in reversed(range(window.size)):
        winner = jnp.where((taps[index] == y) | jnp.isnan(taps[index]), index, winner)
    return winner


def _max_pool_forward(
    backend: Backend, x: Array, windows: Windows
) -> tuple[Array, tuple[_Size, dict[int, Array]]]:
    size, y, winners = x.shape[2:], channels_last(x), {}
    # Pooling the last dim first settles ties in row-major order.
    for axis in reversed(range(1, len(windows) + 1)):
        x, y = y, window_max(backend, y, axis, windows[axis - 1])
        winners[axis] = _first_winner(x, y, axis, windows[axis - 1])
    return channels_first(y), (Static(size), winners)  # A byte a window, and not the input.


def _max_pool_backward(
    backend: Backend, saved: tuple[_Size, dict[int, Array]], dy: Array, windows: Windows
) -> tuple[Array]:
    size, winners = saved
    dx = channels_last(dy)
    for axis, (window, length) in enumerate(zip(windows, size.value, strict=True), start=1):
        winner = _for_each_tap(winners[axis], axis, window)
        won = winner == lax.broadcasted_iota(winner.dtype, winner.shape, axis + 1)
        dx = _spread(jnp.where(won, _for_each_tap(dx, axis, window), 0), axis, window, length)
    return (channels_first(dx),)


_max_pool = Primitive("max_pool", _max_pool_forward, _max_pool_backward)


def avg_pool2d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Array:
    """Average each window of `[batch, channels, height, width]`.

    `stride` defaults to `kernel_size`. The overhang that `ceil_mode` adds is never counted.
    """
    images = _images("avg_pool2d", x)
    size, stride = images.shape[2:], kernel_size if stride is None else stride
    windows = make_windows("avg_pool2d", size, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(images, windows=windows, count_pad=count_include_pad, ceil_mode=ceil_mode)


@Kernel
def window_sum(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    return _reduce(x, axis, window, 0.0, lax.add)


def _along(vector: Any, axis: int, x: Array) -> Array:
    return lax.broadcast_in_dim(jnp.asarray(vector, x.dtype), x.shape, (axis,))


def _averaged(sums: Array, axis: int, window: Window, length: int, count_pad: bool) -> Array:
    """Divide by the number of cells that count in each window."""
    starts = jnp.arange(sums.shape[axis]) * window.stride - window.before
    low, high = (-window.before, length + window.after) if count_pad else (0, length)
    cells = jnp.minimum(starts + window.size, high) - jnp.maximum(starts, low)
    return sums / _along(jnp.maximum(cells, 1), axis, sums)


def _avg_pool_forward(
    backend: Backend, x: Array, windows: Windows, count_pad: bool, ceil_mode: bool
) -> tuple[Array, _Size]:
    size, y = x.shape[2:], widen(channels_last(x))
    for axis, (window, length) in enumerate(zip(windows, size, strict=True), start=1):
        y = window_sum(backend, y, axis, _with_overhang(window, length, ceil_mode))
        y = _averaged(y, axis, window, length, count_pad)
    return channels_first(y.astype(x.dtype)), Static(size)


def _avg_pool_backward(
    backend: Backend, size: _Size, dy: Array, windows: Windows, count_pad: bool, ceil_mode: bool
) -> tuple[Array]:
    dx = widen(channels_last(dy))
    for axis, (window, length) in enumerate(zip(windows, size.value, strict=True), start=1):
        share = _averaged(dx, axis, window, length, count_pad)
        dx = _spread(_for_each_tap(share, axis, window), axis, window, length)
    return (channels_first(dx.astype(dy.dtype)),)


_avg_pool = Primitive("avg_pool", _avg_pool_forward, _avg_pool_backward)


def adaptive_avg_pool2d(x: ArrayLike, output_size: PerDim) -> Array:
    """Average `[batch, channels, height, width]` into `output_size` bins.

    Along a dim of length `n`, bin `i` runs from `floor(i * n / out)` to `ceil((i + 1) * n / out)`.
    """
    images = _images("adaptive_avg_pool2d", x)
    size, bins = images.shape[2:], per_dim("adaptive_avg_pool2d", "output_size", output_size, 2)
    if 0 in size:
        raise ValueError(f"adaptive_avg_pool2d got input of size {size}, but expected some cells.")
    if all(length % count == 0 for length, count in zip(size, bins, strict=True)):
        return avg_pool2d(
            images, [length // count for length, count in zip(size, bins, strict=True)]
        )
    return _adaptive_avg_pool(images, bins=bins)


def _averaging_matrix(length: int, bins: int) -> NDArray[np.float64]:
    index, cell = np.arange(bins)[:, None], np.arange(length)
    inside = (cell >= index * length // bins) & (cell < -(-(index + 1) * length // bins))
    return np.asarray(inside / inside.sum(1, keepdims=True))


def _apply_sparse(x: Array, matrices: Sequence[NDArray[np.float64]]) -> Array:
    """Multiply each spatial dim by a matrix. A dense product would spread a NaN to every bin."""
    y = widen(channels_last(x))
    for axis, matrix in enumerate(matrices, start=1):
        columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix != 0).sum(1).max()]
        taps = jnp.take(y, columns, axis, mode="clip")
        factors = jnp.asarray(np.take_along_axis(matrix, columns, 1), y.dtype)
        factors = lax.broadcast_in_dim(factors, taps.shape, (axis, axis + 1))
        y = (jnp.where(factors != 0, taps, 0) * factors).sum(axis + 1)
    return channels_first(y.astype(x.dtype))


def _adaptive_forward(backend: Backend, x: Array, bins: tuple[int, ...]) -> tuple[Array, _Size]:
    return _apply_sparse(x, list(map(_averaging_matrix, x.shape[2:], bins))), Static(x.shape[2:])


def _adaptive_backward(
    backend: Backend, size: _Size, dy: Array, bins: tuple[int, ...]
) -> tuple[Array]:
    return (_apply_sparse(dy, [matrix.T for matrix in map(_averaging_matrix, size.value, bins)]),)


_adaptive_avg_pool = Primitive("adaptive_avg_pool", _adaptive_forward, _adaptive_backward)
