"""Convolutions. The kernels take images with channels last, and any number of spatial dims."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import widen
from burnjax.ops.arguments import check_channels, check_rank, check_vector, floats, integer
from burnjax.ops.layout import channel_sum, channels_first, channels_last
from burnjax.ops.primitive import Kernel, Primitive
from burnjax.ops.windows import Padding, PerDim, Window, Windows, make_windows


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `[batch, in, h, w]` with `[out, in / groups, kh, kw]`, and add `[out]`.

    An entry of a per-dim `padding` may be a `(before, after)` pair.
    """
    images, filters, offsets = floats("conv2d", x=x, weight=weight, bias=bias)
    check_rank("conv2d", "input", images, "batch", "channels", "height", "width")
    check_rank("conv2d", "weight", filters, "out", "in / groups", "height", "width")
    check_vector("conv2d", "bias", offsets, filters.shape[0], "an output channel")
    groups = integer("conv2d", "groups", groups)
    if groups < 1 or filters.shape[0] % groups:
        raise ValueError(
            f"conv2d got groups={groups}, but expected a divisor of the weight's "
            f"{filters.shape[0]} output channels."
        )
    source = f"the weight of shape {filters.shape} with groups={groups}"
    check_channels("conv2d", images, filters.shape[1] * groups, source)
    windows = make_windows("conv2d", images.shape[2:], filters.shape[2:], stride, padding, dilation)
    return _conv(images, filters, offsets, windows=windows, groups=groups)


@Kernel
def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """`[batch, *size, in]` and `[out, in / groups, *kernel]` give `[batch, *positions, out]`."""
    image_dims = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return lax.conv_general_dilated(
        x,
        weight,
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        lhs_dilation=[window.spacing for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=lax.ConvDimensionNumbers(image_dims, tuple(range(x.ndim)), image_dims),
        feature_group_count=groups,
    )


@Kernel
def conv_input_grad(
    backend: Backend, x: Array, weight: Array, dy: Array, windows: Windows, groups: int
) -> Array:
    """Convolve `dy`, spread out by the stride, with the weight mirrored and turned around."""
    outputs, inputs, *kernel = weight.shape
    turned = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    turned = turned.reshape(groups * inputs, outputs // groups, *kernel)
    reverse = tuple(
        Window(
            window.size,
            dilation=window.dilation,
            before=window.span - 1 - window.before,
            after=window.span - 1 - window.after + window.slack(length) % window.stride,
            spacing=window.stride,
        )
        for window, length in zip(windows, x.shape[1:-1], strict=True)
    )
    return conv(backend, dy, jnp.flip(turned, range(2, x.ndim)), reverse, groups)


@Kernel
def conv_weight_grad(backend: Backend, x: Array, dy: Array, windows: Windows, groups: int) -> Array:
    """Convolve `x` with `dy`. Batch and channels swap roles, as do stride and dilation."""
    batch, *size, channels = x.shape
    by_channel = jnp.moveaxis(x.reshape(batch, *size, groups, channels // groups), (-1, 0), (0, -1))
    by_channel = by_channel.reshape(channels // groups, *size, groups * batch)
    swapped = tuple(
        Window(
            window.count(length),
            stride=window.dilation,
            dilation=window.stride,
            before=window.before,
            after=window.after - window.slack(length) % window.stride,
        )
        for window, length in zip(windows, size, strict=True)
    )
    return jnp.moveaxis(conv(backend, by_channel, jnp.moveaxis(dy, -1, 0), swapped, groups), -1, 0)


_Saved = tuple[Array, Array, Array | None]


def _conv_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> tuple[Array, _Saved]:
    y = conv(backend, channels_last(x), weight, windows, groups)
    if bias is not None:
        y = y + jnp.broadcast_to(bias, y.shape)
    return channels_first(y), (x, weight, bias)


def _conv_backward(
    backend: Backend, saved: _Saved, dy: Array, windows: Windows, groups: int
) -> _Saved:
    x, weight, bias = saved
    x, dy = channels_last(x), channels_last(dy)
    dx = conv_input_grad(backend, x, weight, dy, windows, groups)
    dweight = conv_weight_grad(backend, x, dy, windows, groups)
    dbias = None if bias is None else channel_sum(backend, widen(dy)).astype(bias.dtype)
    return channels_first(dx), dweight, dbias


_conv = Primitive("conv", _conv_forward, _conv_backward)
