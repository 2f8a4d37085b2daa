"""Padding, and the unfolding of images into windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import Shape, check_choice, check_rank, operand, scalar_of
from burnjax.ops.base.windows import Padding, PerDim, Windows, make_windows, per_dim
from burnjax.ops.tensor.indexing import select
from burnjax.ops.tensor.shape import cat, expand, permute, with_shape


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
    cells = _window_cells(images, windows)
    batch, channels, taps, rows, columns = cells.shape
    return with_shape(cells, batch, channels * taps, rows * columns)


def _window_cells(images: Array, windows: Windows) -> Array:
    """`[batch, channels, h, w]` to `[batch, channels, kh * kw, rows, columns]`."""
    cells = pad(images, [(each.before, each.after) for each in windows])
    sizes: list[int] = []
    for dim, window in enumerate(windows, start=2):
        starts = np.arange(window.count(images.shape[dim])) * window.stride
        positions = np.arange(0, window.span, window.dilation)[:, None] + starts
        cells = select(cells, dim, positions.ravel())
        sizes += positions.shape
    cells = permute(with_shape(cells, *images.shape[:2], *sizes), (0, 1, 2, 4, 3, 5))
    return with_shape(cells, *images.shape[:2], sizes[0] * sizes[2], sizes[1], sizes[3])
