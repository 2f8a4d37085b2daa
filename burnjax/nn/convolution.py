"""Convolution layers."""

import math
from typing import Self

from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias
from burnjax.nn.options import Padding2d, Pair, resolve_padding


class Conv2d(Module):
    """Maps `[batch, in, h, w]` to `[batch, out, h', w']`. The weight is as in `ops.conv2d`."""

    weight: Param
    bias: Param | None = None
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: int = 1
    padding: Padding2d = "valid"

    def forward(self, x: Array) -> Array:
        weight = self.weight.value
        return ops.conv2d(
            x,
            weight,
            None if self.bias is None else self.bias.value,
            stride=self.stride,
            padding=resolve_padding(
                self.padding, x.shape, weight.shape[2:], self.stride, self.dilation
            ),
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv2dConfig(Config):
    """`channels` is `(in, out)`."""

    channels: tuple[PositiveInt, PositiveInt]
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: PositiveInt = 1
    padding: Padding2d = "valid"
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if any(count % self.groups for count in self.channels):
            raise ValueError(f"groups is {self.groups}, but should divide both of {self.channels}.")
        return self

    def init(self, key: Array) -> Conv2d:
        inputs, outputs = self.channels
        taps = math.prod(self.kernel_size)
        fans = Fans(inputs // self.groups * taps, outputs // self.groups * taps)
        shape = (outputs, inputs // self.groups, *self.kernel_size)
        weight, bias = weight_and_bias(
            self.initializer, key, shape, outputs if self.bias else None, fans
        )
        return Conv2d(weight, bias, self.stride, self.dilation, self.groups, self.padding)
