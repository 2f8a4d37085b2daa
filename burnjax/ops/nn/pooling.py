"""Pools. Each is separable, so one rule along one axis serves any number of dims."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, check_rank, operand
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.pooling import NO_CELL, window_argmax
from burnjax.ops.base.layout import ImageLayout
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.windows import (
    SPATIAL_DIMS,
    Padding,
    PerDim,
    Window,
    Windows,
    make_windows,
    pad_dim,
)
from burnjax.ops.tensor.indexing import mask_fill, take

_Size = Static[tuple[int, ...]]


_Sliding = tuple[PerDim, PerDim | None, Padding]  # Kernel size, stride and padding.


def images(op: str, dims: int, x: ArrayLike) -> Array:
    values = operand(op, x, FLOATS)
    check_rank(op, "input", values, "batch", "channels", *SPATIAL_DIMS[dims])
    return values


def _windows(op: str, x: Array, sliding: _Sliding, dilation: PerDim, ceil_mode: bool) -> Windows:
    kernel_size, stride, padding = sliding
    stride = kernel_size if stride is None else stride
    return make_windows(op, x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)


def _with_overhang(window: Window, ceil_mode: bool) -> Window:
    """Pad the end so that a last, partial window counts, unless it starts beyond the input."""
    if not ceil_mode:
        return window
    after = min(window.after + window.stride - 1, window.span - 1)
    # However wide the padding is, only the last window is dropped.
    return dataclasses.replace(window, after=max(after, window.after - 1))


def _by_axis(
    layout: ImageLayout, windows: Windows, size: tuple[int, ...]
) -> Iterable[tuple[int, Window, int]]:
    return zip(itertools.count(layout.first_spatial_axis), windows, size, strict=False)


def max_pool1d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> Array:
    """Take the maximum of each window of `[batch, channels, length]`, as `max_pool2d` does."""
    values, windows = _max_operands(
        "max_pool1d", 1, x, (kernel_size, stride, padding), dilation, ceil_mode
    )
    return _max_pool(values, windows=windows)


def max_pool2d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> Array:
    """Take the maximum of each window. The gradient of a tie goes to its first cell.

    Args:
        x: `[batch, channels, height, width]`. The result's sides are as in `conv2d`.
        kernel_size: One int, or one for each spatial dim.
        stride: By default, `kernel_size`.
        padding: As in `conv2d`, like `dilation`, but with `-inf`.
        ceil_mode: Whether a last, partial window counts. One that starts beyond the input does not.

    >>> ops.max_pool2d(jnp.arange(8.0).reshape(1, 1, 2, 4), 2).tolist()
    [[[[5.0, 7.0]]]]
    """
    values, windows = _max_operands(
        "max_pool2d", 2, x, (kernel_size, stride, padding), dilation, ceil_mode
    )
    return _max_pool(values, windows=windows)


def max_pool3d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> Array:
    """Pool `[batch, channels, depth, height, width]`, as `max_pool2d` does."""
    values, windows = _max_operands(
        "max_pool3d", 3, x, (kernel_size, stride, padding), dilation, ceil_mode
    )
    return _max_pool(autocast_float32(values), windows=windows)


def max_pool1d_with_indices(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """Return `max_pool1d`, and the position of each maximum along the last dim."""
    sliding = kernel_size, stride, padding
    values, windows = _max_operands("max_pool1d_with_indices", 1, x, sliding, dilation, ceil_mode)
    positions = window_argmax(values, 2, windows[0])
    return _maxima_at(values, positions, 2), jnp.where(positions == NO_CELL, -1, positions)


def max_pool2d_with_indices(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """Return `max_pool2d`, and where each maximum is, as `row * width + column`."""
    sliding = kernel_size, stride, padding
    values, windows = _max_operands("max_pool2d_with_indices", 2, x, sliding, dilation, ceil_mode)
    # As in `max_pool2d`, the columns go first, which settles ties in row-major order.
    columns = window_argmax(values, 3, windows[1])
    by_row = _maxima_at(values, columns, 3)
    rows = window_argmax(by_row, 2, windows[0])
    columns = jnp.take_along_axis(columns, rows, 2, fill_value=NO_CELL)
    indices = jnp.where(columns == NO_CELL, -1, rows * values.shape[3] + columns)
    return _maxima_at(by_row, rows, 2), indices


def _maxima_at(x: Array, positions: Array, dim: int) -> Array:
    return mask_fill(take(x, positions, dim=dim), positions == NO_CELL, -jnp.inf)


def _max_operands(
    op: str, dims: int, x: ArrayLike, sliding: _Sliding, dilation: PerDim, ceil_mode: bool
) -> tuple[Array, Windows]:
    values = images(op, dims, x)
    windows = _windows(op, values, sliding, dilation, ceil_mode)
    return values, tuple(_with_overhang(window, ceil_mode) for window in windows)


def _max_pool_forward(
    backend: Backend, x: Array, windows: Windows
) -> tuple[Array, tuple[_Size, dict[int, Array]]]:
    layout = kernels.image_layout(backend)
    size, y, winners = x.shape[2:], layout.enter(x), {}
    # Pooling the last dim first settles ties in row-major order.
    for axis, window in reversed(list(enumerate(windows, layout.first_spatial_axis))):
        y, winners[axis] = kernels.window_max_fwd(backend, y, axis, window)
    return layout.exit(y), (Static(size), winners)  # An integer a window, and not the input.


def _max_pool_backward(
    backend: Backend, saved: tuple[_Size, dict[int, Array]], dy: Array, windows: Windows
) -> tuple[Array]:
    size, winners = saved
    layout = kernels.image_layout(backend)
    dx = layout.enter(dy)
    for axis, window, length in _by_axis(layout, windows, size.value):
        dx = kernels.window_max_bwd(backend, dx, winners[axis], axis, window, length)
    return (layout.exit(dx),)


_max_pool = Primitive("max_pool", _max_pool_forward, _max_pool_backward)


def avg_pool1d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Array:
    """Average each window of `[batch, channels, length]`, as `avg_pool2d` does."""
    return average_pool(
        "avg_pool1d", 1, x, (kernel_size, stride, padding), count_include_pad, ceil_mode
    )


def avg_pool2d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Array:
    """Average each window.

    Args:
        x: `[batch, channels, height, width]`. The result's sides are as in `conv2d`.
        kernel_size: One int, or one for each spatial dim.
        stride: By default, `kernel_size`.
        padding: As in `conv2d`.
        count_include_pad: Whether the padding counts in the divisor.
        ceil_mode: As in `max_pool2d`. The last window's overhang is never in the divisor.

    >>> ops.avg_pool2d(jnp.arange(8.0).reshape(1, 1, 2, 4), 2).tolist()
    [[[[2.5, 4.5]]]]
    """
    return average_pool(
        "avg_pool2d", 2, x, (kernel_size, stride, padding), count_include_pad, ceil_mode
    )


def avg_pool3d(
    x: ArrayLike,
    kernel_size: PerDim,
    stride: PerDim | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Array:
    """Average each window of `[batch, channels, depth, height, width]`, as `avg_pool2d` does."""
    x = autocast_float32(images("avg_pool3d", 3, x))
    return average_pool(
        "avg_pool3d", 3, x, (kernel_size, stride, padding), count_include_pad, ceil_mode
    )


def average_pool(
    op: str, dims: int, x: ArrayLike, sliding: _Sliding, count_pad: bool, ceil_mode: bool
) -> Array:
    values = images(op, dims, x)
    windows = _windows(op, values, sliding, 1, ceil_mode)
    return _avg_pool(values, windows=windows, count_pad=bool(count_pad), ceil_mode=bool(ceil_mode))


def _averaged(
    backend: Backend, sums: Array, axis: int, window: Window, length: int, count_pad: bool
) -> Array:
    """Divide by the number of cells that count in each window."""
    starts = jnp.arange(sums.shape[axis]) * window.stride - window.before
    low, high = (-window.before, length + window.after) if count_pad else (0, length)
    cells = jnp.minimum(starts + window.size, high) - jnp.maximum(starts, low)
    cells = lax.expand_dims(jnp.maximum(cells, 1).astype(sums.dtype), range(1, sums.ndim - axis))
    averages: Array = run_formula(backend, lambda xp, sums, cells: sums / cells, sums, cells)
    return averages


def _avg_pool_forward(
    backend: Backend, x: Array, windows: Windows, count_pad: bool, ceil_mode: bool
) -> tuple[Array, _Size]:
    layout = kernels.image_layout(backend)
    size, y = x.shape[2:], upcast(layout.enter(x))
    for axis, window, length in _by_axis(layout, windows, size):
        y = kernels.window_sum(backend, y, axis, _with_overhang(window, ceil_mode))
        y = _averaged(backend, y, axis, window, length, count_pad)
    return layout.exit(y.astype(x.dtype)), Static(size)


def _avg_pool_backward(
    backend: Backend, size: _Size, dy: Array, windows: Windows, count_pad: bool, ceil_mode: bool
) -> tuple[Array]:
    layout = kernels.image_layout(backend)
    dx = upcast(layout.enter(dy))
    for axis, window, length in _by_axis(layout, windows, size.value):
        share = _averaged(backend, dx, axis, window, length, count_pad)
        dx = _window_sum_transposed(backend, share, axis, window, length)
    return (layout.exit(dx.astype(dy.dtype)),)


def _window_sum_transposed(
    backend: Backend, shares: Array, axis: int, window: Window, length: int
) -> Array:
    """Give each cell the sum of the shares of the windows that hold it.

    In each run of `stride` cells, the first `extra` lie in `overlap + 1` windows, and the others in
    `overlap`. So two window sums serve them all.
    """
    overlap, extra = divmod(window.size, window.stride)
    runs = -(-(window.before + length) // window.stride)

    def sums_for(cells: int, windows: int) -> Array:
        sums = pad_dim(shares, axis, 0, max(windows - 1, 0), runs - shares.shape[axis])
        if windows != 1:
            sums = (
                kernels.window_sum(backend, sums, axis, Window(windows))
                if windows
                else jnp.zeros_like(sums)
            )
        return jnp.repeat(jnp.expand_dims(sums, axis + 1), cells, axis + 1)

    parts = [(extra, overlap + 1), (window.stride - extra, overlap)]
    by_run = jnp.concat([sums_for(*part) for part in parts if part[0]], axis=axis + 1)
    padded = lax.collapse(by_run, axis, axis + 2)
    return lax.slice_in_dim(padded, window.before, window.before + length, axis=axis)


_avg_pool = Primitive("avg_pool", _avg_pool_forward, _avg_pool_backward)
