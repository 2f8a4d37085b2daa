"""Pools over `[batch, channels, length]` and `[batch, channels, height, width]`."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.nn.padding import Padding1d, Padding2d, Pair, resolve_padding


class MaxPool1d(Module):
    """Takes the maximum of each window of `[batch, channels, length]`."""

    kernel_size: int
    stride: int
    padding: Padding1d
    dilation: int
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride, dilation = self.kernel_size, self.stride, self.dilation
        padding = resolve_padding(self.padding, x.shape, [size], stride, dilation)
        return ops.max_pool1d(x, size, stride, padding, dilation, self.ceil_mode)


class MaxPool1dConfig(Config):
    """`stride` defaults to `kernel_size`."""

    kernel_size: PositiveInt
    stride: PositiveInt | None = None
    padding: Padding1d = "valid"
    dilation: PositiveInt = 1
    ceil_mode: bool = False

    def init(self) -> MaxPool1d:
        stride = self.stride or self.kernel_size
        return MaxPool1d(self.kernel_size, stride, self.padding, self.dilation, self.ceil_mode)


class MaxPool2d(Module):
    """Takes the maximum of each window of `[batch, channels, height, width]`."""

    kernel_size: Pair
    stride: Pair
    padding: Padding2d
    dilation: Pair
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride, dilation = self.kernel_size, self.stride, self.dilation
        padding = resolve_padding(self.padding, x.shape, size, stride, dilation)
        return ops.max_pool2d(x, size, stride, padding, dilation, self.ceil_mode)


class MaxPool2dConfig(Config):
    """`strides` defaults to `kernel_size`."""

    kernel_size: Pair
    strides: Pair | None = None
    padding: Padding2d = "valid"
    dilation: Pair = (1, 1)
    ceil_mode: bool = False

    def init(self) -> MaxPool2d:
        stride = self.strides or self.kernel_size
        return MaxPool2d(self.kernel_size, stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool1d(Module):
    """Averages each window of `[batch, channels, length]`."""

    kernel_size: int
    stride: int
    padding: Padding1d
    count_include_pad: bool
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride = self.kernel_size, self.stride
        padding = resolve_padding(self.padding, x.shape, [size], stride)
        return ops.avg_pool1d(x, size, stride, padding, self.count_include_pad, self.ceil_mode)


class AvgPool1dConfig(Config):
    """`stride` defaults to `kernel_size`."""

    kernel_size: PositiveInt
    stride: PositiveInt | None = None
    padding: Padding1d = "valid"
    count_include_pad: bool = True
    ceil_mode: bool = False

    def init(self) -> AvgPool1d:
        size, stride = self.kernel_size, self.stride or self.kernel_size
        return AvgPool1d(size, stride, self.padding, self.count_include_pad, self.ceil_mode)


class AvgPool2d(Module):
    """Averages each window of `[batch, channels, height, width]`."""

    kernel_size: Pair
    stride: Pair
    padding: Padding2d
    count_include_pad: bool
    ceil_mode: bool

    def forward(self, x: Array) -> Array:
        size, stride = self.kernel_size, self.stride
        padding = resolve_padding(self.padding, x.shape, size, stride)
        return ops.avg_pool2d(x, size, stride, padding, self.count_include_pad, self.ceil_mode)


class AvgPool2dConfig(Config):
    """`strides` defaults to `kernel_size`."""

    kernel_size: Pair
    strides: Pair | None = None
    padding: Padding2d = "valid"
    count_include_pad: bool = True
    ceil_mode: bool = False

    def init(self) -> AvgPool2d:
        size, stride = self.kernel_size, self.strides or self.kernel_size
        return AvgPool2d(size, stride, self.padding, self.count_include_pad, self.ceil_mode)


class AdaptiveAvgPool1d(Module):
    """Averages `[batch, channels, length]` into `[batch, channels, output_size]`."""

    output_size: int

    def forward(self, x: Array) -> Array:
        return ops.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool1dConfig(Config):
    output_size: PositiveInt

    def init(self) -> AdaptiveAvgPool1d:
        return AdaptiveAvgPool1d(self.output_size)


class AdaptiveAvgPool2d(Module):
    """Averages `[batch, channels, height, width]` into `[batch, channels, *output_size]`."""

    output_size: Pair

    def forward(self, x: Array) -> Array:
        return ops.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveAvgPool2dConfig(Config):
    output_size: Pair

    def init(self) -> AdaptiveAvgPool2d:
        return AdaptiveAvgPool2d(self.output_size)
