"""What the deep image models share."""

import math
from collections.abc import Iterator
from typing import Literal

import jax
from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.scope import check_key

_LEAST_IMAGENET_SIDE = 64


def keys_from(key: Array) -> Iterator[Array]:
    check_key(key, "init")
    while True:
        key, fresh = jax.random.split(key)
        yield fresh


class ConvNorm(Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm

    def forward(self, x: Array) -> Array:
        y: Array = self.norm(self.conv(x))
        return y


def conv_norm(
    key: Array, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> ConvNorm:
    conv = nn.Conv2dConfig(
        (inputs, outputs),
        (size, size),
        stride=(stride, stride),
        padding=size // 2,
        groups=groups,
        bias=False,  # BatchNorm would subtract it again.
        initializer=nn.KaimingNormal(math.sqrt(2), fan_out_only=True),
    )
    return ConvNorm(conv.init(key), nn.BatchNormConfig(outputs).init())


def global_average(x: Array) -> Array:
    return ops.flatten(ops.adaptive_avg_pool2d(x, 1), 1)


class ImageModelConfig(Config):
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    d_output: PositiveInt = 1000
    stem: Literal["imagenet", "small"] | None = None

    @property
    def _has_small_stem(self) -> bool:
        if self.stem is None:
            return min(self.input_shape[1:]) < _LEAST_IMAGENET_SIDE
        return self.stem == "small"
