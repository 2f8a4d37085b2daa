"""Deformable convolution."""

from typing import Self

from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Module, Param
from burnjax.core.param import uncast
from burnjax.nn.checks import check_divides
from burnjax.nn.conv import Channels, ConvConfig
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.padding import Padding2d, Pair, resolve_padding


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


class DeformConv2dConfig(ConvConfig[DeformConv2d]):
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
