"""Convolutions, with channels first. An entry of a per-dim `padding` may be `(before, after)`.

The kernels take images with channels last, and any number of spatial dims.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import Shape, check_channels, check_rank, check_vector, floats, integer
from burnjax.core.backend_registry import Backend
from burnjax.ops.base.layout import channels_first, channels_last
from burnjax.ops.base.primitive import Kernel, Primitive
from burnjax.ops.base.windows import (
    SPATIAL_DIMS,
    Padding,
    PerDim,
    Window,
    Windows,
    make_windows,
    parse_windows,
    per_dim,
)
from burnjax.ops.tensor.matmul import add_bias, bias_grad


def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `[batch, in, length]` with `[out, in / groups, *kernel]`, and add `[out]`."""
    return _convolve(1, (x, weight, bias), (stride, padding, dilation), groups)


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
    """Cross-correlate `[batch, in, h, w]` with `[out, in / groups, *kernel]`, and add `[out]`."""
    return _convolve(2, (x, weight, bias), (stride, padding, dilation), groups)


def conv3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `[batch, in, d, h, w]` with `[out, in / groups, *kernel]`, plus `[out]`."""
    return _convolve(3, (x, weight, bias), (stride, padding, dilation), groups)


def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    padding_out: PerDim = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv1d`. The weight is `[in, out / groups, *kernel]`."""
    return _deconvolve(1, (x, weight, bias), (stride, padding, dilation), padding_out, groups)


def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    padding_out: PerDim = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv2d`. The weight is `[in, out / groups, *kernel]`."""
    return _deconvolve(2, (x, weight, bias), (stride, padding, dilation), padding_out, groups)


def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerDim = 1,
    padding: Padding = 0,
    padding_out: PerDim = 0,
    dilation: PerDim = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv3d`. The weight is `[in, out / groups, *kernel]`."""
    return _deconvolve(3, (x, weight, bias), (stride, padding, dilation), padding_out, groups)


_Operands = tuple[ArrayLike, ArrayLike, ArrayLike | None]
_Sliding = tuple[PerDim, Padding, PerDim]  # Stride, padding and dilation.
_Saved = tuple[Array, Array, Array | None]


def _checked(op: str, dims: int, operands: _Operands, groups: int, transposed: bool) -> _Saved:
    x, weight, bias = floats(op, x=operands[0], weight=operands[1], bias=operands[2])
    whole, split = ("in", "out") if transposed else ("out", "in")
    check_rank(op, "input", x, "batch", "channels", *SPATIAL_DIMS[dims])
    check_rank(op, "weight", weight, whole, f"{split} / groups", *SPATIAL_DIMS[dims])
    if weight.shape[0] % integer(op, "groups", groups, minimum=1):
        raise ValueError(
            f"{op} got groups={groups}, but expected a divisor of the weight's "
            f"{weight.shape[0]} {whole}put channels."
        )
    channels = {whole: weight.shape[0], split: weight.shape[1] * groups}
    check_channels(
        op, x, channels["in"], f"the weight of shape {weight.shape} with groups={groups}"
    )
    check_vector(op, "bias", bias, channels["out"], "an output channel")
    return x, weight, bias


def _convolve(dims: int, operands: _Operands, sliding: _Sliding, groups: int) -> Array:
    op = f"conv{dims}d"
    x, weight, bias = _checked(op, dims, operands, groups, transposed=False)
    windows = make_windows(op, x.shape[2:], weight.shape[2:], *sliding)
    return _conv(x, weight, bias, windows=windows, groups=int(groups))


def _deconvolve(
    dims: int, operands: _Operands, sliding: _Sliding, padding_out: PerDim, groups: int
) -> Array:
    op = f"conv_transpose{dims}d"
    x, weight, bias = _checked(op, dims, operands, groups, transposed=True)
    # These are the windows of the convolution that maps the output back to the input.
    windows = tuple(
        dataclasses.replace(window, after=window.after - extra)
        for window, extra in zip(
            parse_windows(op, dims, weight.shape[2:], *sliding),
            per_dim(op, "padding_out", padding_out, dims, minimum=0),
            strict=True,
        )
    )
    size = _transposed_size(x, windows)
    if any(isinstance(length, int) and length < 1 for length in (*size, *x.shape[2:])):
        raise ValueError(
            f"{op} got input of size {x.shape[2:]} with padding {sliding[1]}, which leaves an "
            f"output of size {size}. Use a larger input or less padding."
        )
    return _conv_transpose(x, weight, bias, windows=windows, groups=int(groups))


def _transposed_size(x: Array, windows: Windows) -> Shape:
    return tuple(
        (count - 1) * window.stride + window.span - window.before - window.after
        for window, count in zip(windows, x.shape[2:], strict=True)
    )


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


def _conv_input_grad(
    backend: Backend, size: Shape, weight: Array, dy: Array, windows: Windows, groups: int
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
        for window, length in zip(windows, size, strict=True)
    )
    return conv(backend, dy, jnp.flip(turned, range(2, dy.ndim)), reverse, groups)


def _conv_weight_grad(
    backend: Backend, x: Array, dy: Array, windows: Windows, groups: int
) -> Array:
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


@Kernel
def conv_grads(
    backend: Backend, x: Array, weight: Array, dy: Array, windows: Windows, groups: int
) -> tuple[Array, Array]:
    """Both gradients of `conv`, so that they can share work. XLA drops an unused one."""
    dx = _conv_input_grad(backend, x.shape[1:-1], weight, dy, windows, groups)
    return dx, _conv_weight_grad(backend, x, dy, windows, groups)


def _conv_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> tuple[Array, _Saved]:
    y = conv(backend, channels_last(x), weight, windows, groups)
    return channels_first(add_bias(backend, y, bias)), (x, weight, bias)


def _conv_backward(
    backend: Backend, saved: _Saved, dy: Array, windows: Windows, groups: int
) -> _Saved:
    x, weight, bias = saved
    dy = channels_last(dy)
    dx, dweight = conv_grads(backend, channels_last(x), weight, dy, windows, groups)
    return channels_first(dx), dweight, bias_grad(dy, bias)


_conv = Primitive("conv", _conv_forward, _conv_backward)


def _conv_transpose_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> tuple[Array, _Saved]:
    shape = (x.shape[0], *_transposed_size(x, windows), weight.shape[1] * groups)
    unused = jnp.zeros_like(x, shape=shape)  # The input's gradient does not depend on the input.
    y, _ = conv_grads(backend, unused, weight, channels_last(x), windows, groups)
    return channels_first(add_bias(backend, y, bias)), (x, weight, bias)


def _conv_transpose_backward(
    backend: Backend, saved: _Saved, dy: Array, windows: Windows, groups: int
) -> _Saved:
    # The convolution's rule, with the input and the output in each other's place.
    x, weight, bias = saved
    dy = channels_last(dy)
    _, dweight = conv_grads(backend, dy, weight, channels_last(x), windows, groups)
    return channels_first(conv(backend, dy, weight, windows, groups)), dweight, bias_grad(dy, bias)


_conv_transpose = Primitive("conv_transpose", _conv_transpose_forward, _conv_transpose_backward)
