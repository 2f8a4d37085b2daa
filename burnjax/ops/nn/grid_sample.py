"""Grid sampling, as in spatial transformer networks."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, check_choice, check_shape, operand, sizes
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.recorder import one_op
from burnjax.ops.nn.pooling import images
from burnjax.ops.nn.sample import Sampling, sample
from burnjax.ops.tensor.arithmetic import add, mul
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import flip, permute, with_shape
from burnjax.ops.tensor.slicing import chunk


def affine_grid_2d(
    transform: ArrayLike, dims: Sequence[int], *, align_corners: bool = True
) -> Array:
    """Return the grid with which `grid_sample_2d` warps images by affine maps.

    Args:
        transform: `[batch, 2, 3]`. Each maps an output pixel's `(x, y, 1)` to the `(x, y)` that it
            reads, both from -1 to 1.
        dims: The output's `(batch, channels, height, width)`.
        align_corners: Give `grid_sample_2d` the same. As in Burn, the default is true here and
            false there.

    Returns:
        `[batch, height, width, 2]`.

    >>> ops.affine_grid_2d(jnp.eye(2, 3)[None], (1, 1, 1, 3)).tolist()
    [[[[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]]]]
    """
    op = "affine_grid_2d"
    matrices, shape = autocast_float32(operand(op, transform, FLOATS, "transform")), sizes(op, dims)
    if len(shape) != 4:
        raise ValueError(f"{op} got dims={dims}, but expected (batch, channels, height, width).")
    check_shape(op, "transform", matrices, (shape[0], 2, 3))
    wide = with_shape(upcast_op(matrices), shape[0], 1, 1, 2, 3)
    by_x, by_y, shift = (with_shape(x, *wide.shape[:-1]) for x in chunk(wide, 3, -1))
    y, x = (_pixel_centers(length, align_corners, wide.dtype) for length in shape[2:])
    # Not a matmul, which a GPU would round to 10 bits.
    grid = add(mul(by_x, x[:, None]), add(mul(by_y, y[:, None, None]), shift))
    return cast(grid, matrices.dtype)


def _pixel_centers(length: int, align_corners: bool, dtype: Any) -> Array:
    extent = jnp.maximum(jnp.asarray(length) - bool(align_corners), 1)
    return (2 * jnp.arange(length) + 1 - length).astype(dtype) / extent.astype(dtype)


def grid_sample_2d(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Array:
    """Read images at the positions in `grid`, as PyTorch's `grid_sample` does.

    Args:
        x: `[batch, channels, height, width]`.
        grid: `[batch, height', width', 2]`: for each output pixel an `(x, y)`, from `(-1, -1)` at
            the top left to `(1, 1)` at the bottom right. Keep it in float32 for 16-bit images.
        mode: `"bilinear"`, `"nearest"` or `"bicubic"`.
        padding_mode: What lies outside: `"zeros"`, the `"border"` or a `"reflection"`.
        align_corners: Whether -1 and 1 are the corner pixels' centers, and not their outer edges.

    Returns:
        `[batch, channels, height', width']`, in the dtype of `x`.

    >>> ops.grid_sample_2d(jnp.array([[[[1.0, 3.0]]]]), jnp.zeros((1, 1, 1, 2))).tolist()
    [[[[2.0]]]]
    """
    op = "grid_sample_2d"
    check_choice(op, "mode", mode, ["bilinear", "nearest", "bicubic"])
    check_choice(op, "padding_mode", padding_mode, ["zeros", "border", "reflection"])
    pixels, points = autocast_float32(images(op, 2, x)), operand(op, grid, FLOATS, "grid")
    if 0 in pixels.shape[2:]:
        raise ValueError(f"{op} got input of size {pixels.shape[2:]}, but expected some pixels.")
    if points.ndim != 4 or (points.shape[0], points.shape[3]) != (pixels.shape[0], 2):
        raise ValueError(
            f"{op} got grid of shape {points.shape}, but expected ({pixels.shape[0]}, height, "
            "width, 2): an (x, y) for each output pixel of each image, on the last dim."
        )
    sampling = Sampling(mode, padding_mode, bool(align_corners))
    return one_op("grid_sample", _grid_sample, pixels, points, sampling=sampling)


def _grid_sample(x: Array, grid: Array, sampling: Sampling) -> Array:
    batch, rows, columns, _ = grid.shape
    points = flip(with_shape(upcast_op(grid), batch, rows * columns, 2), [2])
    size = jnp.stack([jnp.asarray(length, points.dtype) for length in x.shape[2:]])
    points = add(mul(points, (size - sampling.align_corners) / 2), (size - 1) / 2)
    y = sample(permute(x, (0, 2, 3, 1)), points, None, sampling=sampling)
    return permute(with_shape(y, batch, rows, columns, x.shape[1]), (0, 3, 1, 2))
