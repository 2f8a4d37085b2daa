"""Transposed convolutions."""

from collections.abc import Callable
from typing import ClassVar

from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from burnjax import ops
from burnjax.core import Module, Param
from burnjax.core.param import autocast, value_of
from burnjax.nn.config import M
from burnjax.nn.conv import Channels, ConvConfig
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.padding import (
    ExplicitPadding1d,
    ExplicitPadding2d,
    ExplicitPadding3d,
    NonNegativePair,
    NonNegativeTriple,
    Pair,
    Triple,
)
from burnjax.ops._internal import Padding, PerDim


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

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose2d, x)


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution from `[batch, in, d, h, w]` to `[batch, out, d', h', w']`.

    It is `ConvTranspose2d` with three spatial dims. `ConvTranspose3dConfig` describes the options.

    Attributes:
        weight: `[in, out / groups, *kernel_size]`.
        bias: `[out]`, or None.
    """

    def forward(self, x: Array) -> Array:
        return self._run(ops.conv_transpose3d, x)


class _ConvTransposeConfig(ConvConfig[M]):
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
