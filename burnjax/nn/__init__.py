"""Layers and losses, with Burn's config names, defaults and record names. Channels come first."""

from burnjax.nn.convolution import Conv2d, Conv2dConfig
from burnjax.nn.dropout import Dropout, DropoutConfig
from burnjax.nn.initializers import (
    Constant,
    KaimingNormal,
    KaimingUniform,
    Normal,
    Ones,
    Uniform,
    XavierNormal,
    XavierUniform,
    Zeros,
)
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.losses import CrossEntropyLoss, CrossEntropyLossConfig
from burnjax.nn.normalization import BatchNorm, BatchNormConfig
from burnjax.nn.pooling import (
    AdaptiveAvgPool2d,
    AdaptiveAvgPool2dConfig,
    AvgPool2d,
    AvgPool2dConfig,
    MaxPool2d,
    MaxPool2dConfig,
)

__all__ = [
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool2dConfig",
    "AvgPool2d",
    "AvgPool2dConfig",
    "BatchNorm",
    "BatchNormConfig",
    "Constant",
    "Conv2d",
    "Conv2dConfig",
    "CrossEntropyLoss",
    "CrossEntropyLossConfig",
    "Dropout",
    "DropoutConfig",
    "KaimingNormal",
    "KaimingUniform",
    "Linear",
    "LinearConfig",
    "MaxPool2d",
    "MaxPool2dConfig",
    "Normal",
    "Ones",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "Zeros",
]
