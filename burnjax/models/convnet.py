"""Small convolutional network."""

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
    """A small CNN from `[batch, channels, height, width]` to `[batch, d_output]`.

    It is sized for the config's `input_shape`, since the head flattens the last feature map.

    Attributes:
        blocks: Each has a convolution, a BatchNorm, max pooling if the image is large enough, and a
            ReLU.
        head: The `Mlp` that makes the outputs.
    """

    blocks: list[ConvBlock]
    head: Mlp

    def forward(self, x: Array) -> Array:
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class ConvNetConfig(Config):
    """A small CNN: blocks of a 3x3 convolution, BatchNorm and ReLU, and then an MLP.

    A block also halves the image by max pooling, if both its sides are at least 8 long.

    Attributes:
        input_shape: `(channels, height, width)` of one image.
        d_output: The number of outputs: classes, or values to predict.
        channels: The number of output channels of each block.
        hidden: The width of each of the MLP's hidden layers.
        dropout: The dropout probability after each of those.
    """

    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    d_output: PositiveInt
    channels: tuple[PositiveInt, ...] = (32, 64, 64)
    hidden: tuple[PositiveInt, ...] = (128,)
    dropout: FractionBelowOne = 0.2

    def init(self, key: Array) -> ConvNet:
        """Return a `ConvNet`, with weights drawn from `key`."""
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
