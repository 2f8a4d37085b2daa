"""A small convolutional classifier."""

from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key
from burnjax.models.mlp import Mlp, MlpConfig


class ConvBlock(Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm
    pool: nn.MaxPool2d | None

    def forward(self, x: Array) -> Array:
        x = self.norm(self.conv(x))
        # Pooling before the ReLU gives the same result for a quarter of the work.
        return ops.relu(x if self.pool is None else self.pool(x))


class ConvNet(Module):
    """Maps `[batch, channels, height, width]` to `[batch, d_output]`."""

    blocks: list[ConvBlock]
    head: Mlp

    def forward(self, x: Array) -> Array:
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class ConvNetConfig(Config):
    """Blocks of a 3x3 convolution, BatchNorm and ReLU, and then an `Mlp` with `hidden` layers.

    `input_shape` is `(channels, height, width)`, and `channels` has the width of each block.
    A block also halves the image by max pooling, while its sides are at least 8 long.
    """

    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    d_output: PositiveInt
    channels: tuple[PositiveInt, ...] = (32, 64, 64)
    hidden: tuple[PositiveInt, ...] = (128,)
    dropout: FractionBelowOne = 0.2

    def init(self, key: Array) -> ConvNet:
        head_key, *keys = split_key(key, len(self.channels) + 1)
        inputs, height, width = self.input_shape
        blocks = []
        for outputs, key in zip(self.channels, keys, strict=True):
            # BatchNorm would subtract a bias again.
            conv = nn.Conv2dConfig((inputs, outputs), (3, 3), padding="same", bias=False)
            pool = None
            if min(height, width) >= 8:
                pool, height, width = nn.MaxPool2dConfig((2, 2)).init(), height // 2, width // 2
            blocks.append(ConvBlock(conv.init(key), nn.BatchNormConfig(outputs).init(), pool))
            inputs = outputs
        head = MlpConfig(
            (inputs, height, width), self.d_output, hidden=self.hidden, dropout=self.dropout
        )
        return ConvNet(blocks, head.init(head_key))
