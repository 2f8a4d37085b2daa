"""Padding, and the unfolding of images into windows and back."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import NUMBERS, Shape, check_choice, check_rank, operand, scalar_of
from burnjax.ops.base.windows import Padding, PerDim, Window, make_windows, per_dim
from burnjax.ops.tensor.indexing import resized, select
from burnjax.ops.tensor.scatter import select_assign
from burnjax.ops.tensor.shape import cat, expand, permute, with_shape
from burnjax.ops.tensor.slicing import narrow


def pad(
    x: ArrayLike, padding: Sequence[Any], mode: str = "constant", value: ArrayLike = 0
) -> Array:
    """Pad by `(before, after)` pairs for the trailing dims, or by `(left, right, top, bottom)`.

    `mode` is `"constant"`, `"reflect"` (which does not repeat the edge) or `"edge"`.
    """
    check_choice("pad", "mode", mode, ["constant", "reflect", "edge"])
    padded = operand("pad", x)
    pairs = _pairs(padding, padded.shape)
    for dim, (before, after) in enumerate(pairs, start=padded.ndim - len(pairs)):
        shape = padded.shape
        if not (before or after):
            continue
        if mode == "constant":
            fill = scalar_of("pad", "value", value, padded.dtype)
            head, tail = (
                expand(fill, (*shape[:dim], n, *shape[dim + 1 :])) for n in (before, after)
            )
            padded = cat([head, padded, tail], dim)
            continue
        if (max(before, after) if mode == "reflect" else 0) >= shape[dim]:
            raise ValueError(
                f"pad got {(before, after)} for dim {dim} of size {shape[dim]}, which has too few "
                f"values for the mode {mode!r}. Pad by less, or with a constant."
            )
        cells = np.pad(np.arange(shape[dim]), (before, after), mode)  # type: ignore[call-overload]
        padded = select(padded, dim, cells)
    return padded


def _pairs(padding: Any, shape: Shape) -> list[tuple[int, ...]]:
    entries = list(padding) if isinstance(padding, list | tuple) else [padding]
    is_pair = [isinstance(entry, list | tuple) for entry in entries]
    if len(entries) == 4 and not any(is_pair):
        entries, is_pair = [entries[2:], entries[:2]], []
    if not all(is_pair) or len(entries) > len(shape):
        raise ValueError(
            f"pad got {padding!r} for shape {shape}, but expected (before, after) pairs for some "
            "trailing dims, or (left, right, top, bottom) for the last two."
        )
    return [per_dim("pad", "padding", entry, 2, minimum=0) for entry in entries]


def unfold4d(
    x: ArrayLike,
    kernel_size: PerDim,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
) -> Array:
    """Lay out the windows of `[batch, c, h, w]` as `[batch, c * kh * kw, windows]`."""
    images = operand("unfold4d", x)
    check_rank("unfold4d", "input", images, "batch", "channels", "height", "width")
    windows = make_windows("unfold4d", images.shape[2:], kernel_size, stride, padding, dilation)
    cells = pad(images, [(each.before, each.after) for each in windows])
    sizes: list[int] = []
    for dim, window in enumerate(windows, start=2):
        positions = _tap_positions(window, images.shape[dim])
        cells = select(cells, dim, positions.ravel())
        sizes += positions.shape
    (batch, channels), (kh, rows, kw, columns) = images.shape[:2], sizes
    cells = permute(with_shape(cells, batch, channels, *sizes), (0, 1, 2, 4, 3, 5))
    return with_shape(cells, batch, channels * kh * kw, rows * columns)


def _tap_positions(window: Window, length: int) -> Array:
    """`[taps, windows]`: the cell of the padded dim that each tap of each window covers."""
    starts = jnp.arange(window.count(length)) * window.stride
    return jnp.arange(0, window.span, window.dilation)[:, None] + starts[None]


def fold4d(
    x: ArrayLike,
    output_size: PerDim,
    kernel_size: PerDim,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
) -> Array:
    """Add up the windows of `[batch, c * kh * kw, windows]` into `[batch, c, *output_size]`.

    This is col2im, the transpose of `unfold4d`. It undoes that op only where no windows overlap.

    >>> ops.fold4d(jnp.ones((1, 2, 2)), (1, 3), (1, 2)).tolist()
    [[[[1.0, 2.0, 1.0]]]]
    """
    columns = operand("fold4d", x, NUMBERS)
    check_rank("fold4d", "input", columns, "batch", "channels * kh * kw", "windows")
    size = per_dim("fold4d", "output_size", output_size, 2)
    windows = make_windows("fold4d", size, kernel_size, stride, padding, dilation)
    down, across = positions = list(map(_tap_positions, windows, size))
    taps, counts = zip(down.shape, across.shape, strict=True)
    channels, extra = divmod(columns.shape[1], math.prod(taps))
    if extra or columns.shape[2] != math.prod(counts):
        raise ValueError(
            f"fold4d got input of shape {columns.shape}, but expected (batch, channels * "
            f"{math.prod(taps)}, {math.prod(counts)}), as an output of size {size} holds {counts} "
            f"windows of size {taps}. Give it the image size and the options of unfold4d."
        )
    # With the channels last, each update is a run of neighbouring values.
    batch = columns.shape[0]
    cells = permute(with_shape(columns, batch, channels, *taps, *counts), (0, 2, 4, 3, 5, 1))
    cells = with_shape(cells, batch, down.size, across.size, channels)
    for dim, (window, length, at) in enumerate(zip(windows, size, positions, strict=True), start=1):
        padded = resized(cells.shape, dim, window.before + length + window.after)
        cells = select_assign(jnp.zeros(padded, cells.dtype), dim, at.ravel(), cells)
        cells = narrow(cells, dim, window.before, length)
    return permute(cells, (0, 3, 1, 2))
