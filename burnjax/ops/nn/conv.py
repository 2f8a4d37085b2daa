"""Convolutions. Channels come first."""

import dataclasses

import jax
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import Shape, check_channels, check_rank, check_vector, floats, integer
from burnjax.core.backend_registry import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.general import add_bias
from burnjax.ops.base.layout import channels_first, channels_last
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.windows import (
    SPATIAL_DIMS,
    Padding,
    PerDim,
    Windows,
    make_windows,
    parse_windows,
    per_dim,
)
from burnjax.ops.tensor.matmul import bias_grad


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
    """Convolve `[batch, in, length]` with `[out, in / groups, kernel]`, as `conv2d` does."""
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
    """Convolve images. As in PyTorch, this is a cross-correlation: the kernel is not flipped.

    Args:
        x: `[batch, in, height, width]`.
        weight: `[out, in / groups, kernel_height, kernel_width]`.
        bias: `[out]`.
        stride: One int, or one for each spatial dim, like `dilation`.
        padding: Zeros on both sides. A dim's entry may be `(before, after)`.
        groups: Splits the channels into this many convolutions. With `in`, it is depthwise.

    Returns:
        `[batch, out, height', width']`, where a side is
        `(side + before + after - dilation * (kernel - 1) - 1) // stride + 1`.

    >>> ops.conv2d(jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3)), stride=2, padding=1).shape
    (1, 4, 4, 4)
    """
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
    """Convolve `[batch, in, d, h, w]` with `[out, in / groups, *kernel]`, as `conv2d` does."""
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
    """As `conv_transpose2d`, for `[batch, in, length]` and `[in, out / groups, kernel]`."""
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
    """The transposed convolution: the gradient of `conv2d` for its input, which upsamples.

    Args:
        x: `[batch, in, height, width]`.
        weight: `[in, out / groups, kernel_height, kernel_width]`.
        bias: `[out]`.
        stride: As in `conv2d`, like `dilation` and `groups`.
        padding: Crops the output.
        padding_out: Lengthens the output at its end. PyTorch calls it `output_padding`.

    Returns:
        `[batch, out, height', width']`, where a side is
        `(side - 1) * stride + dilation * (kernel - 1) + 1 - before - after + padding_out`.

    >>> ops.conv_transpose2d(jnp.ones((1, 3, 4, 4)), jnp.ones((3, 2, 2, 2)), stride=2).shape
    (1, 2, 8, 8)
    """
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
    """As `conv_transpose2d`, for `[batch, in, d, h, w]` and `[in, out / groups, *kernel]`."""
    return _deconvolve(3, (x, weight, bias), (stride, padding, dilation), padding_out, groups)


_Operands = tuple[ArrayLike, ArrayLike, ArrayLike | None]
_Sliding = tuple[PerDim, Padding, PerDim]  # Stride, padding and dilation.
_Saved = tuple[Array, Array, Array | None]


def conv_operands(op: str, dims: int, operands: _Operands, groups: int, transposed: bool) -> _Saved:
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
    x, weight, bias = conv_operands(op, dims, operands, groups, transposed=False)
    windows = make_windows(op, x.shape[2:], weight.shape[2:], *sliding)
    return _conv(x, weight, bias, windows=windows, groups=int(groups))


def _deconvolve(
    dims: int, operands: _Operands, sliding: _Sliding, padding_out: PerDim, groups: int
) -> Array:
    op = f"conv_transpose{dims}d"
    x, weight, bias = conv_operands(op, dims, operands, groups, transposed=True)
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


def _conv_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> tuple[Array, _Saved]:
    y = kernels.conv(backend, channels_last(x), weight, windows, groups)
    return channels_first(add_bias(backend, y, bias)), (x, weight, bias)


def _conv_backward(
    backend: Backend, saved: _Saved, dy: Array, windows: Windows, groups: int
) -> _Saved:
    x, weight, bias = saved
    dy = channels_last(dy)
    dx, dweight = kernels.conv_grads(backend, channels_last(x), weight, windows, groups, dy)
    return channels_first(dx), dweight, bias_grad(backend, dy, bias)


_conv = Primitive("conv", _conv_forward, _conv_backward)


def _conv_transpose_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int
) -> tuple[Array, _Saved]:
    shape = (x.shape[0], *_transposed_size(x, windows), weight.shape[1] * groups)
    like = jax.ShapeDtypeStruct(shape, x.dtype)
    y = kernels.conv_input_grad(backend, like, weight, windows, groups, channels_last(x))
    return channels_first(add_bias(backend, y, bias)), (x, weight, bias)


def _conv_transpose_backward(
    backend: Backend, saved: _Saved, dy: Array, windows: Windows, groups: int
) -> _Saved:
    # The convolution's rule, with the input and the output in each other's place.
    x, weight, bias = saved
    dy = channels_last(dy)
    dweight = kernels.conv_weight_grad(backend, dy, weight, windows, groups, channels_last(x))
    return (
        channels_first(kernels.conv(backend, dy, weight, windows, groups)),
        dweight,
        bias_grad(backend, dy, bias),
    )


_conv_transpose = Primitive("conv_transpose", _conv_transpose_forward, _conv_transpose_backward)
