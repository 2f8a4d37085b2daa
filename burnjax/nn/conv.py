"""Convolution layers, and their transposes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax import Array
from pydantic import NonNegativeInt, PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.core.param import autocast, value_of
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias
from burnjax.nn.padding import (
    AnyPadding,
    Cells1d,
    Cells2d,
    Cells3d,
    Padding1d,
    Padding2d,
    Padding3d,
    Pair,
    PairFromZero,
    Triple,
    TripleFromZero,
    resolve_padding,
)
from burnjax.ops.base.windows import Padding, PerDim

Channels = tuple[PositiveInt, PositiveInt]


class _Conv(Module):
    weight: Param
    bias: Param | None = None
    stride: PerDim = 1
    dilation: PerDim = 1
    groups: int = 1
    padding: AnyPadding = "valid"

    def _run(self, op: Callable[..., Array], x: Array) -> Array:
        weight = self.weight.value
        return op(
            autocast(x, self.weight),
            weight,
            value_of(self.bias),
            stride=self.stride,
            padding=resolve_padding(
                self.padding, x.shape, weight.shape[2:], self.stride, self.dilation
            ),
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv1d(_Conv):
    """Maps `[batch, in, length]` to `[batch, out, length']`, as `ops.conv1d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv1d, x)


class Conv2d(_Conv):
    """Maps `[batch, in, h, w]` to `[batch, out, h', w']`, as `ops.conv2d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv2d, x)


class Conv3d(_Conv):
    """Maps `[batch, in, d, h, w]` to `[batch, out, d', h', w']`, as `ops.conv3d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv3d, x)


class _ConvTranspose(Module):
    weight: Param
    bias: Param | None = None
    stride: PerDim = 1
    dilation: PerDim = 1
    groups: int = 1
    padding: Padding = 0
    padding_out: PerDim = 0

    def _run(self, op: Callable[..., Array], x: Array) -> Array:
        return op(
            autocast(x, self.weight),
            self.weight.value,
            value_of(self.bias),
            stride=self.stride,
            padding=self.padding,
            padding_out=self.padding_out,
            dilation=self.dilation,
            groups=self.groups,
        )


class ConvTranspose1d(_ConvTranspose):
    """Maps `[batch, in, length]` to `[batch, out, length']`, as `ops.conv_transpose1d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose1d, x)


class ConvTranspose2d(_ConvTranspose):
    """Maps `[batch, in, h, w]` to `[batch, out, h', w']`, as `ops.conv_transpose2d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose2d, x)


class ConvTranspose3d(_ConvTranspose):
    """Maps `[batch, in, d, h, w]` to `[batch, out, d', h', w']`, as `ops.conv_transpose3d`."""

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose3d, x)


L = TypeVar("L", bound=_Conv | _ConvTranspose)


class _ConvConfig(Config):
    """What the six configs share. Each declares its own fields, since their types differ."""

    @model_validator(mode="after")
    def _check_groups(self: Any) -> Any:
        if any(count % self.groups for count in self.channels):
            raise ValueError(f"groups is {self.groups}, but should divide both of {self.channels}.")
        return self

    def _build(self: Any, layer: type[L], key: Array, kernel: Sequence[int], **more: Any) -> L:
        inputs, outputs = self.channels
        fans = Fans(*(count // self.groups * math.prod(kernel) for count in self.channels))
        whole, split = outputs, inputs
        if issubclass(layer, _ConvTranspose):
            # As in Burn and PyTorch, the fans follow the weight's layout.
            whole, split, fans = inputs, outputs, Fans(fans.fan_out, fans.fan_in)
        shape = (whole, split // self.groups, *kernel)
        params = weight_and_bias(self.initializer, key, shape, outputs if self.bias else None, fans)
        options = self.stride, self.dilation, self.groups, self.padding
        return layer(*params, *options, **more)


class Conv1dConfig(_ConvConfig):
    channels_in: PositiveInt
    channels_out: PositiveInt
    kernel_size: PositiveInt
    stride: PositiveInt = 1
    dilation: PositiveInt = 1
    groups: PositiveInt = 1
    padding: Padding1d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    @property
    def channels(self) -> Channels:
        return self.channels_in, self.channels_out

    def init(self, key: Array) -> Conv1d:
        return self._build(Conv1d, key, [self.kernel_size])


class Conv2dConfig(_ConvConfig):
    """`channels` is `(in, out)`."""

    channels: Channels
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1
    padding: Padding2d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> Conv2d:
        return self._build(Conv2d, key, self.kernel_size)


class Conv3dConfig(_ConvConfig):
    """`channels` is `(in, out)`."""

    channels: Channels
    kernel_size: Triple
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: PositiveInt = 1
    padding: Padding3d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> Conv3d:
        return self._build(Conv3d, key, self.kernel_size)


class ConvTranspose1dConfig(_ConvConfig):
    """`channels` is `(in, out)`. `padding` crops the output, and `padding_out` lengthens it."""

    channels: Channels
    kernel_size: PositiveInt
    stride: PositiveInt = 1
    dilation: PositiveInt = 1
    groups: PositiveInt = 1
    padding: Cells1d = 0
    padding_out: NonNegativeInt = 0
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> ConvTranspose1d:
        return self._build(ConvTranspose1d, key, [self.kernel_size], padding_out=self.padding_out)


class ConvTranspose2dConfig(_ConvConfig):
    """`channels` is `(in, out)`. `padding` crops the output, and `padding_out` lengthens it."""

    channels: Channels
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1
    padding: Cells2d = 0
    padding_out: PairFromZero = (0, 0)
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> ConvTranspose2d:
        return self._build(ConvTranspose2d, key, self.kernel_size, padding_out=self.padding_out)


class ConvTranspose3dConfig(_ConvConfig):
    """`channels` is `(in, out)`. `padding` crops the output, and `padding_out` lengthens it."""

    channels: Channels
    kernel_size: Triple
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: PositiveInt = 1
    padding: Cells3d = 0
    padding_out: TripleFromZero = (0, 0, 0)
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> ConvTranspose3d:
        return self._build(ConvTranspose3d, key, self.kernel_size, padding_out=self.padding_out)
