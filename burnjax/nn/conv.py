"""Convolutions: plain, transposed and deformable."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jax import Array
from pydantic import NonNegativeInt, PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Module, Param
from burnjax.core.layouts import Layout
from burnjax.core.param import autocast, uncast, value_of
from burnjax.nn.checks import check_divides
from burnjax.nn.config import LayerConfig, M
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias
from burnjax.nn.padding import (
    AnyPadding,
    ExplicitPadding1d,
    ExplicitPadding2d,
    ExplicitPadding3d,
    NonNegativePair,
    NonNegativeTriple,
    Padding1d,
    Padding2d,
    Padding3d,
    Pair,
    Triple,
    resolve_padding,
)
from burnjax.ops._internal import Padding, PerDim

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
    """A convolution from `[batch, in, length]` to `[batch, out, length']`.

    It is `Conv2d` with one spatial dim. `Conv1dConfig` describes the options.

    Attributes:
        weight: `[out, in / groups, kernel_size]`.
        bias: `[out]`, or None.
    """

    _layouts: ClassVar = {"weight": Layout(3)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv1d, x)


class Conv2d(_Conv):
    """A convolution from `[batch, in, height, width]` to `[batch, out, height', width']`.

    As in PyTorch, it is a cross-correlation: the kernel is not flipped. `Conv2dConfig` describes
    the options. Along each spatial dim, with `padding` on both sides:

        size' = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    Attributes:
        weight: `[out, in / groups, *kernel_size]`.
        bias: `[out]`, or None.

    >>> layer = nn.Conv2dConfig((2, 3), 3, stride=2, padding="same").init(key)
    >>> layer(jnp.ones((1, 2, 4, 4))).shape
    (1, 3, 2, 2)
    """

    _layouts: ClassVar = {"weight": Layout(4)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv2d, x)


class Conv3d(_Conv):
    """A convolution from `[batch, in, d, h, w]` to `[batch, out, d', h', w']`.

    It is `Conv2d` with three spatial dims. `Conv3dConfig` describes the options.

    Attributes:
        weight: `[out, in / groups, *kernel_size]`.
        bias: `[out]`, or None.
    """

    _layouts: ClassVar = {"weight": Layout(5)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv3d, x)


class _ConvConfig(LayerConfig[M]):
    """What the configs share. Each declares its own fields, since their types and order differ.

    Attributes:
        channels: The numbers of channels, as `(in, out)`.
        kernel_size: The size of the kernel.
        stride: The step from one window to the next.
        dilation: The distance between the kernel's taps.
        groups: Splits the channels into this many separate convolutions. One for each input channel
            gives a depthwise convolution.
        padding: Zeros around the input: `"valid"` for none, `"same"` for an output of
            `ceil(size / stride)`, one int, or an int or `(before, after)` for each spatial dim.
        bias: Whether to add a trained bias to each output channel.
        initializer: How the weight and the bias are drawn.
    """

    _is_transposed: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_groups(self: Any) -> Any:
        if any(count % self.groups for count in self.channels):
            raise ValueError(f"groups is {self.groups}, but should divide both of {self.channels}.")
        return self

    def init(self, key: Array) -> M:
        """Return the layer, with weights drawn from `key`."""
        weight, bias = self._draw_params(key)
        return self._build(weight=weight, bias=bias)

    def _draw_params(self: Any, key: Array) -> tuple[Param, Param | None]:
        kernel = [self.kernel_size] if isinstance(self.kernel_size, int) else self.kernel_size
        # As in Burn and PyTorch, the fans follow the weight's layout, also if it is transposed.
        first, second = self.channels if self._is_transposed else self.channels[::-1]
        fans = Fans(*(count // self.groups * math.prod(kernel) for count in (second, first)))
        shape, bias_size = (first, second // self.groups, *kernel), self.channels[1]
        return weight_and_bias(self.initializer, key, shape, bias_size if self.bias else None, fans)


class Conv1dConfig(_ConvConfig[Conv1d]):
    """Builds a `Conv1d`.

    Attributes:
        channels_in: The number of input channels.
        channels_out: The number of output channels.
    """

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
        """`(channels_in, channels_out)`, as the other convolutions' configs have it."""
        return self.channels_in, self.channels_out


class Conv2dConfig(_ConvConfig[Conv2d]):
    """Builds a `Conv2d`. A size is one int, or `(height, width)`."""

    channels: Channels
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1
    padding: Padding2d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER


class Conv3dConfig(_ConvConfig[Conv3d]):
    """Builds a `Conv3d`. A size is one int, or `(depth, height, width)`."""

    channels: Channels
    kernel_size: Triple
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: PositiveInt = 1
    padding: Padding3d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER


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
    """A transposed convolution from `[batch, in, length]` to `[batch, out, length']`.

    It is `ConvTranspose2d` with one spatial dim. `ConvTranspose1dConfig` describes the options.

    Attributes:
        weight: `[in, out / groups, kernel_size]`.
        bias: `[out]`, or None.
    """

    _layouts: ClassVar = {"weight": Layout(3, inputs_first=True)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose1d, x)


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution, or deconvolution, of `[batch, in, height, width]`.

    It upsamples to `[batch, out, height', width']`, as the gradient of a `Conv2d` by its input
    does. `ConvTranspose2dConfig` describes the options. Along each spatial dim:

        size' = (size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + padding_out + 1

    Attributes:
        weight: `[in, out / groups, *kernel_size]`.
        bias: `[out]`, or None.

    >>> layer = nn.ConvTranspose2dConfig((3, 2), 3, stride=2, padding=1, padding_out=1).init(key)
    >>> layer(jnp.ones((1, 3, 2, 2))).shape
    (1, 2, 4, 4)
    """

    _layouts: ClassVar = {"weight": Layout(4, inputs_first=True)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose2d, x)


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution from `[batch, in, d, h, w]` to `[batch, out, d', h', w']`.

    It is `ConvTranspose2d` with three spatial dims. `ConvTranspose3dConfig` describes the options.

    Attributes:
        weight: `[in, out / groups, *kernel_size]`.
        bias: `[out]`, or None.
    """

    _layouts: ClassVar = {"weight": Layout(5, inputs_first=True)}

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose3d, x)


class _ConvTransposeConfig(_ConvConfig[M]):
    """The options that mean something else once a convolution is transposed.

    Attributes:
        stride: The step in the output from one input position to the next: the upsampling factor.
        padding: How much to crop from the output's sides: one int, or an int or `(before, after)`
            for each spatial dim.
        padding_out: How much to add to the output's end. PyTorch's `output_padding`.
    """

    _is_transposed: ClassVar[bool] = True


class ConvTranspose1dConfig(_ConvTransposeConfig[ConvTranspose1d]):
    """Builds a `ConvTranspose1d`."""

    channels: Channels
    kernel_size: PositiveInt
    stride: PositiveInt = 1
    dilation: PositiveInt = 1
    groups: PositiveInt = 1
    padding: ExplicitPadding1d = 0
    padding_out: NonNegativeInt = 0
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER


class ConvTranspose2dConfig(_ConvTransposeConfig[ConvTranspose2d]):
    """Builds a `ConvTranspose2d`. A size is one int, or `(height, width)`."""

    channels: Channels
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1
    padding: ExplicitPadding2d = 0
    padding_out: NonNegativePair = (0, 0)
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER


class ConvTranspose3dConfig(_ConvTransposeConfig[ConvTranspose3d]):
    """Builds a `ConvTranspose3d`. A size is one int, or `(depth, height, width)`."""

    channels: Channels
    kernel_size: Triple
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    groups: PositiveInt = 1
    padding: ExplicitPadding3d = 0
    padding_out: NonNegativeTriple = (0, 0, 0)
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER


class DeformConv2d(Module):
    """A `Conv2d` whose taps are moved by offsets, which another layer usually predicts.

    It calls `ops.deform_conv2d`, and has the weights of torchvision's `DeformConv2d`. Mixed
    precision keeps it in float32, as PyTorch's autocast does.

    Attributes:
        weight: `[out, in / weight_groups, *kernel_size]`.
        bias: `[out]`, or None.

    >>> x, offsets = jnp.ones((1, 2, 5, 5)), nn.Conv2dConfig((2, 18), 3).init(key)
    >>> nn.DeformConv2dConfig((2, 4), 3).init(key)(x, offsets(x)).shape
    (1, 4, 3, 3)
    """

    weight: Param
    bias: Param | None
    stride: Pair
    dilation: Pair
    weight_groups: int
    offset_groups: int
    padding: Padding2d

    _layouts: ClassVar = {"weight": Layout(4)}

    def forward(self, x: Array, offset: Array, mask: Array | None = None) -> Array:
        """Convolve, and return `[batch, out, height', width']`.

        Args:
            x: `[batch, in, height, width]`.
            offset: `[batch, offset_groups * taps * 2, height', width']`: for each of the kernel's
                taps, the pixels down and then to the right.
            mask: `[batch, offset_groups * taps, height', width']`: a factor for each tap.
        """
        weight, stride, dilation = uncast(self.weight), self.stride, self.dilation
        return ops.deform_conv2d(
            x,
            offset,
            weight,
            mask,
            None if self.bias is None else uncast(self.bias),
            stride=stride,
            padding=resolve_padding(self.padding, x.shape, weight.shape[2:], stride, dilation),
            dilation=dilation,
            weight_groups=self.weight_groups,
            offset_groups=self.offset_groups,
        )


class DeformConv2dConfig(_ConvConfig[DeformConv2d]):
    """Builds a `DeformConv2d`. A size is one int, or `(height, width)`.

    Attributes:
        weight_groups: Splits the channels into this many separate convolutions.
        offset_groups: Splits the input's channels into this many parts with their own offsets.
    """

    channels: Channels
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    weight_groups: PositiveInt = 1
    offset_groups: PositiveInt = 1
    padding: Padding2d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    @property
    def groups(self) -> int:
        """`weight_groups`, as the other convolutions' configs have it."""
        return self.weight_groups

    @model_validator(mode="after")
    def _check_offset_groups(self) -> Self:
        check_divides("offset_groups", self.offset_groups, "channels[0]", self.channels[0])
        return self
