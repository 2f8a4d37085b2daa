"""ResNet. The stride is on the 3x3 convolution, as in torchvision."""

from collections.abc import Iterator
from typing import Literal

from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax.core import Module
from burnjax.models.layers import ConvNorm, ImageModelConfig, conv_norm, global_average, keys_from

_BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


class ResidualBlock(Module):
    layers: list[ConvNorm]
    shortcut: ConvNorm | None

    def forward(self, x: Array) -> Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(ops.relu(y))
        return ops.relu(ops.add(y, x if self.shortcut is None else self.shortcut(x)))


class ResNet(Module):
    """A residual network from `[batch, channels, height, width]` to `[batch, d_output]`.

    It ends in global average pooling, and so takes images of any size.

    Attributes:
        stem: The first convolution and its BatchNorm.
        pool: The max pooling of the `"imagenet"` stem, or None.
        stages: Four lists of residual blocks. Each but the first halves the image's sides.
        head: The linear classifier.

    >>> shapes = jax.eval_shape(models.ResNetConfig().init, key)  # Draws no weights.
    >>> shapes.num_params()
    11689512
    """

    stem: ConvNorm
    pool: nn.MaxPool2d | None
    stages: list[list[ResidualBlock]]
    head: nn.Linear

    def features(self, x: Array) -> Array:
        """Return the pooled `[batch, features]` that the head reads."""
        x = self.stem(x)
        x = ops.relu(x if self.pool is None else self.pool(x))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return global_average(x)

    def forward(self, x: Array) -> Array:
        return self.head(self.features(x))


class ResNetConfig(ImageModelConfig):
    """ResNet-18, ResNet-34 or ResNet-50. The defaults are for ImageNet.

    Attributes:
        stem: `"imagenet"` starts by dividing the image's sides by four, and `"small"` keeps them.
            By default, `"small"` if a side of `input_shape` is under 64.
        depth: 18 or 34 layers in basic blocks, or 50 in bottleneck blocks.
        width: The number of channels in the first stage. It doubles in each of the other three.
    """

    depth: Literal[18, 34, 50] = 18
    width: PositiveInt = 64

    def init(self, key: Array) -> ResNet:
        """Return a `ResNet`, with weights drawn from `key`."""
        keys, channels = keys_from(key), self.width
        if self._has_small_stem:
            stem, pool = conv_norm(next(keys), self.input_shape[0], channels, 3), None
        else:
            stem = conv_norm(next(keys), self.input_shape[0], channels, 7, stride=2)
            pool = nn.MaxPool2dConfig((3, 3), strides=(2, 2), padding=1).init()
        stages = []
        for level, count in enumerate(_BLOCKS_PER_STAGE[self.depth]):
            width, stage = self.width * 2**level, []
            for stride in [2 if level else 1, *[1] * (count - 1)]:
                block, channels = self._block(keys, channels, width, stride)
                stage.append(block)
            stages.append(stage)
        return ResNet(stem, pool, stages, nn.LinearConfig(channels, self.d_output).init(next(keys)))

    def _block(
        self, keys: Iterator[Array], inputs: int, width: int, stride: int
    ) -> tuple[ResidualBlock, int]:
        if self.depth < 50:
            outputs, shapes = width, [(inputs, width, 3, stride), (width, width, 3, 1)]
        else:
            outputs = 4 * width
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        layers = [conv_norm(next(keys), *shape) for shape in shapes]
        keeps_shape = (inputs, stride) == (outputs, 1)
        shortcut = None if keeps_shape else conv_norm(next(keys), inputs, outputs, 1, stride)
        return ResidualBlock(layers, shortcut), outputs
