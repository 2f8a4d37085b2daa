"""Deformable convolution."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, Shape, integer, operand
from burnjax.ops.base.windows import Padding, PerDim, Window, Windows, make_windows
from burnjax.ops.nn.conv import conv2d, conv_operands
from burnjax.ops.nn.sample import Sampling, sample
from burnjax.ops.tensor.arithmetic import add
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import permute, with_shape


def deform_conv2d(
    x: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    weight_groups: int = 1,
    offset_groups: int = 1,
) -> Array:
    """Convolve images with each tap of each window moved by its own offset.

    Taps read between pixels bilinearly, and zeros outside. With offsets of 0 and no mask, it is
    `conv2d`. The layouts are torchvision's, but `mask` comes before `bias`.

    Args:
        x: `[batch, in, height, width]`.
        offset: `[batch, offset_groups * taps * 2, height', width']`, where `taps` is
            `kernel_height * kernel_width`: for each tap, the pixels down and then to the right.
        weight: `[out, in / weight_groups, kernel_height, kernel_width]`.
        mask: `[batch, offset_groups * taps, height', width']`: a factor for each tap, as in DCNv2.
        bias: `[out]`.
        stride: As in `conv2d`, like `padding` and `dilation`.
        weight_groups: The `groups` of `conv2d`.
        offset_groups: Splits the input's channels into this many parts with their own offsets.

    Returns:
        `[batch, out, height', width']`, with the sides of `conv2d`.

    >>> x, half_right = jnp.array([[[[2.0, 4.0]]]]), jnp.zeros((1, 2, 1, 2)).at[:, 1].set(0.5)
    >>> ops.deform_conv2d(x, half_right, jnp.ones((1, 1, 1, 1))).tolist()
    [[[[3.0, 2.0]]]]
    """
    op = "deform_conv2d"
    x, weight, bias = conv_operands(op, 2, (x, weight, bias), weight_groups, transposed=False)
    if x.shape[1] % integer(op, "offset_groups", offset_groups, minimum=1):
        raise ValueError(
            f"{op} got offset_groups={offset_groups}, but expected a divisor of the input's "
            f"{x.shape[1]} channels."
        )
    windows = make_windows(op, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    size = tuple(map(Window.count, windows, x.shape[2:]))
    batch, (outputs, inputs), taps = x.shape[0], weight.shape[:2], math.prod(weight.shape[2:])
    offset = _for_each_tap("offset", offset, (batch, offset_groups, taps, 2, *size))
    if mask is not None:
        mask = _for_each_tap("mask", mask, (batch, offset_groups, taps, 1, *size))

    # As with im2col, a 1x1 convolution then takes each window's taps as its channels.
    columns = with_shape(_taps(x, offset, mask, windows), batch, *size, taps, weight_groups, inputs)
    columns = permute(columns, (0, 4, 3, 5, 1, 2))
    filters = permute(with_shape(weight, outputs, inputs, taps), (0, 2, 1))
    return conv2d(
        with_shape(columns, batch, taps * x.shape[1], *size),
        with_shape(filters, outputs, taps * inputs, 1, 1),
        bias,
        groups=weight_groups,
    )


def _for_each_tap(name: str, values: ArrayLike, shape: Shape) -> Array:
    """Check offsets or a mask. Return `[batch, offset_groups, height', width', taps, 2 or 1]`."""
    array = operand("deform_conv2d", values, FLOATS, name)
    batch, groups, taps, each, *size = shape
    if array.shape != (expected := (batch, groups * taps * each, *size)):
        raise ValueError(
            f"deform_conv2d got {name} of shape {array.shape}, but expected {expected}: at each "
            f"output pixel, {each} for each of {taps} taps with offset_groups={groups}. Compute it "
            "with a convolution of the same kernel size, stride, padding and dilation."
        )
    return permute(with_shape(upcast_op(array), *shape), (0, 1, 4, 5, 2, 3))


def _taps(x: Array, offset: Array, mask: Array | None, windows: Windows) -> Array:
    """Return what the taps read, as `[batch, height' * width' * taps, offset_groups, channels]`."""
    batch, groups, rows, columns, taps, _ = offset.shape
    down, across = (
        (jnp.arange(count) * w.stride - w.before)[:, None] + jnp.arange(w.size)[None] * w.dilation
        for w, count in zip(windows, (rows, columns), strict=True)
    )
    unmoved = jnp.stack(jnp.broadcast_arrays(down[:, None, :, None], across[:, None]), -1)
    points = add(offset, unmoved.reshape(offset.shape[2:]).astype(offset.dtype))
    # Each offset group is sampled as an image of its own.
    count, channels = rows * columns * taps, x.shape[1] // groups
    y = sample(
        permute(with_shape(x, batch * groups, channels, *x.shape[2:]), (0, 2, 3, 1)),
        with_shape(points, batch * groups, count, 2),
        None if mask is None else with_shape(mask, batch * groups, count),
        sampling=Sampling(),
    )
    return permute(with_shape(y, batch, groups, count, channels), (0, 2, 1, 3))
