"""Pooling."""

import math
from collections.abc import Sequence

from jax import Array
from pydantic import PositiveFloat, PositiveInt

from burnjax import ops
from burnjax.core import Module
from burnjax.nn.config import M, WeightlessConfig
from burnjax.nn.padding import Padding1d, Padding2d, Padding3d, Pair, Triple, resolve_padding
from burnjax.ops._internal import images, upcast_op


class _PoolConfig(WeightlessConfig[M]):
    """What the pools share. Each declares its own fields, since their types differ.

    Attributes:
        kernel_size: The size of each window.
        stride: The step from one window to the next. By default, `kernel_size`.
        strides: The steps from one window to the next. By default, `kernel_size`.
        padding: `"valid"` for none, `"same"` for an output of `ceil(size / stride)`, one int, or an
            int or `(before, after)` for each spatial dim.
        dilation: The distance between the values that a window reads.
        count_include_pad: Whether the padding counts in the average, as zeros.
        p: The order of the norm.
        ceil_mode: Whether to round the output's size up, which keeps a last, partial window.
    """

    def init(self) -> M:
        options = dict(self)
        stride = options.get("stride") or options.get("strides")  # Burn's names in 1-D and 2-D.
        return self._build(stride=stride or options["kernel_size"])


class MaxPool1d(Module):
    """Takes the maximum of each window of `[batch, channels, length]`.

    It is `MaxPool2d` with one spatial dim. `MaxPool1dConfig` describes the options.
    """

    kernel_size: int
    stride: int
    padding: Padding1d
    dilation: int
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride, dilation = self.kernel_size, self.stride, self.dilation
        padding = resolve_padding(self.padding, x.shape, [size], stride, dilation)
        return ops.max_pool1d(x, size, stride, padding, dilation, self.ceil_mode)


class MaxPool1dConfig(_PoolConfig[MaxPool1d]):
    """Builds a `MaxPool1d`."""

    kernel_size: PositiveInt
    stride: PositiveInt | None = None
    padding: Padding1d = "valid"
    dilation: PositiveInt = 1
    ceil_mode: bool = False


class MaxPool2d(Module):
    """Takes the maximum of each window of `[batch, channels, height, width]`.

    `MaxPool2dConfig` describes the options. Along each spatial dim, without `ceil_mode`:

        size' = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    >>> nn.MaxPool2dConfig(2).init()(np.arange(16.0).reshape(1, 1, 4, 4)).tolist()
    [[[[5.0, 7.0], [13.0, 15.0]]]]
    """

    kernel_size: Pair
    stride: Pair
    padding: Padding2d
    dilation: Pair
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride, dilation = self.kernel_size, self.stride, self.dilation
        padding = resolve_padding(self.padding, x.shape, size, stride, dilation)
        return ops.max_pool2d(x, size, stride, padding, dilation, self.ceil_mode)


class MaxPool2dConfig(_PoolConfig[MaxPool2d]):
    """Builds a `MaxPool2d`. A size is one int, or `(height, width)`."""

    kernel_size: Pair
    strides: Pair | None = None
    padding: Padding2d = "valid"
    dilation: Pair = (1, 1)
    ceil_mode: bool = False


class MaxPool3d(Module):
    """Takes the maximum of each window of `[batch, channels, depth, height, width]`.

    It is `MaxPool2d` with three spatial dims. `MaxPool3dConfig` describes the options.
    """

    kernel_size: Triple
    stride: Triple
    padding: Padding3d
    dilation: Triple
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride, dilation = self.kernel_size, self.stride, self.dilation
        padding = resolve_padding(self.padding, x.shape, size, stride, dilation)
        return ops.max_pool3d(x, size, stride, padding, dilation, self.ceil_mode)


class MaxPool3dConfig(_PoolConfig[MaxPool3d]):
    """Builds a `MaxPool3d`. A size is one int, or `(depth, height, width)`."""

    kernel_size: Triple
    strides: Triple | None = None
    padding: Padding3d = "valid"
    dilation: Triple = (1, 1, 1)
    ceil_mode: bool = False


class AvgPool1d(Module):
    """Averages each window of `[batch, channels, length]`.

    It is `AvgPool2d` with one spatial dim. `AvgPool1dConfig` describes the options.
    """

    kernel_size: int
    stride: int
    padding: Padding1d
    count_include_pad: bool
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride = self.kernel_size, self.stride
        padding = resolve_padding(self.padding, x.shape, [size], stride)
        return ops.avg_pool1d(x, size, stride, padding, self.count_include_pad, self.ceil_mode)


class AvgPool1dConfig(_PoolConfig[AvgPool1d]):
    """Builds an `AvgPool1d`."""

    kernel_size: PositiveInt
    stride: PositiveInt | None = None
    padding: Padding1d = "valid"
    count_include_pad: bool = True
    ceil_mode: bool = False


class AvgPool2d(Module):
    """Averages each window of `[batch, channels, height, width]`.

    `AvgPool2dConfig` describes the options. Along each spatial dim, without `ceil_mode`:

        size' = (size + 2 * padding - kernel_size) // stride + 1
    """

    kernel_size: Pair
    stride: Pair
    padding: Padding2d
    count_include_pad: bool
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride = self.kernel_size, self.stride
        padding = resolve_padding(self.padding, x.shape, size, stride)
        return ops.avg_pool2d(x, size, stride, padding, self.count_include_pad, self.ceil_mode)


class AvgPool2dConfig(_PoolConfig[AvgPool2d]):
    """Builds an `AvgPool2d`. A size is one int, or `(height, width)`."""

    kernel_size: Pair
    strides: Pair | None = None
    padding: Padding2d = "valid"
    count_include_pad: bool = True
    ceil_mode: bool = False


class AvgPool3d(Module):
    """Averages each window of `[batch, channels, depth, height, width]`.

    It is `AvgPool2d` with three spatial dims. `AvgPool3dConfig` describes the options.
    """

    kernel_size: Triple
    stride: Triple
    padding: Padding3d
    count_include_pad: bool
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride = self.kernel_size, self.stride
        padding = resolve_padding(self.padding, x.shape, size, stride)
        return ops.avg_pool3d(x, size, stride, padding, self.count_include_pad, self.ceil_mode)


class AvgPool3dConfig(_PoolConfig[AvgPool3d]):
    """Builds an `AvgPool3d`. A size is one int, or `(depth, height, width)`."""

    kernel_size: Triple
    strides: Triple | None = None
    padding: Padding3d = "valid"
    count_include_pad: bool = True
    ceil_mode: bool = False


class LpPool1d(Module):
    """Takes the Lp norm of each window of `[batch, channels, length]`, as `LpPool2d` does."""

    kernel_size: int
    stride: int
    p: float
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        x = images("LpPool1d", 1, x)
        return _lp_pool(x, (self.kernel_size,), (self.stride,), self.p, self.ceil_mode)


class LpPool1dConfig(_PoolConfig[LpPool1d]):
    """Builds an `LpPool1d`."""

    kernel_size: PositiveInt
    stride: PositiveInt | None = None
    p: PositiveFloat = 2.0
    ceil_mode: bool = False


class LpPool2d(Module):
    """Takes the Lp norm of each window of `[batch, channels, height, width]`.

        y = sum(abs(x) ** p) ** (1 / p)

    PyTorch's `LPPool2d` takes no absolute value, and scales up a partial window. A window of zeros
    has the gradient 0.

    >>> round(nn.LpPool2dConfig((1, 2)).init()(np.array([[[[3.0, -4.0]]]])).item(), 4)
    5.0
    """

    kernel_size: Pair
    stride: Pair
    p: float
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        x = images("LpPool2d", 2, x)
        return _lp_pool(x, self.kernel_size, self.stride, self.p, self.ceil_mode)


class LpPool2dConfig(_PoolConfig[LpPool2d]):
    """Builds an `LpPool2d`. A size is one int, or `(height, width)`."""

    kernel_size: Pair
    strides: Pair | None = None
    p: PositiveFloat = 2.0
    ceil_mode: bool = False


def _lp_pool(
    x: Array, sizes: Sequence[int], strides: Sequence[int], p: float, ceil_mode: bool
) -> Array:
    # Zeros fill a partial window, unless it would start beyond the input.
    overhangs = [
        (0, min(x, y) - 1 if ceil_mode else 0) for x, y in zip(sizes, strides, strict=True)
    ]
    average = ops.avg_pool1d if len(sizes) == 1 else ops.avg_pool2d
    means = average(_power(ops.abs(upcast_op(x)), p), sizes, strides, overhangs)
    return ops.cast(_power(ops.mul_scalar(means, math.prod(sizes)), 1 / p), x.dtype)


def _power(x: Array, exponent: float) -> Array:
    """Below an exponent of 1, the slope at 0 would be infinite."""
    return ops.mask_fill(ops.powf_scalar(ops.mask_fill(x, x == 0, 1), exponent), x == 0, 0)


class AdaptiveAvgPool1d(Module):
    """Averages `[batch, channels, length]` into `[batch, channels, output_size]`.

    Output `i` averages the inputs from `floor(i * length / output_size)` up to, but without,
    `ceil((i + 1) * length / output_size)`.
    """

    output_size: int

    def forward(self, x: Array) -> Array:
        return ops.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool1dConfig(WeightlessConfig[AdaptiveAvgPool1d]):
    """Builds an `AdaptiveAvgPool1d`.

    Attributes:
        output_size: The output's length. 1 gives global average pooling.
    """

    output_size: PositiveInt


class AdaptiveAvgPool2d(Module):
    """Averages `[batch, channels, height, width]` into `[batch, channels, *output_size]`.

    Along each spatial dim, the bins are those of `AdaptiveAvgPool1d`.
    """

    output_size: Pair

    def forward(self, x: Array) -> Array:
        return ops.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveAvgPool2dConfig(WeightlessConfig[AdaptiveAvgPool2d]):
    """Builds an `AdaptiveAvgPool2d`.

    Attributes:
        output_size: The output's `(height, width)`, or one int for both. 1 gives global average
            pooling.
    """

    output_size: Pair


class AdaptiveAvgPool3d(Module):
    """Averages `[batch, channels, depth, height, width]` into `[batch, channels, *output_size]`.

    Along each spatial dim, the bins are those of `AdaptiveAvgPool1d`.
    """

    output_size: Triple

    def forward(self, x: Array) -> Array:
        return ops.adaptive_avg_pool3d(x, self.output_size)


class AdaptiveAvgPool3dConfig(WeightlessConfig[AdaptiveAvgPool3d]):
    """Builds an `AdaptiveAvgPool3d`.

    Attributes:
        output_size: The output's `(depth, height, width)`, or one int for all three.
    """

    output_size: Triple
