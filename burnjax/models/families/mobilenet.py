"""MobileNet v2."""

import math
from collections.abc import Iterator

from jax import Array
from pydantic import PositiveFloat

from burnjax import nn, ops
from burnjax.core import Module
from burnjax.core.config import FractionBelowOne
from burnjax.models.layers import ConvNorm, ImageModelConfig, conv_norm, global_average, keys_from
from burnjax.models.rematerialization import recomputing_activations

# For each stage: its expansion, its width, its number of blocks, and the stride of the first.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _relu6(x: Array) -> Array:
    return ops.clamp(x, 0, 6)


class InvertedResidual(Module):
    expand: ConvNorm | None
    depthwise: ConvNorm
    project: ConvNorm
    is_residual: bool

    def forward(self, x: Array) -> Array:
        def residual(x: Array) -> Array:
            y = x if self.expand is None else _relu6(self.expand(x))
            return self.project(_relu6(self.depthwise(y)))

        y = recomputing_activations(residual, x) if self.training else residual(x)
        return ops.add(x, y) if self.is_residual else y


class MobileNet(Module):
    """MobileNet v2, from `[batch, channels, height, width]` to `[batch, d_output]`.

    It ends in global average pooling, and so takes images of any size.

    Attributes:
        stem: The first convolution and its BatchNorm.
        blocks: The inverted residual blocks, each around a depthwise convolution.
        top: The last, 1x1 convolution and its BatchNorm.
        head: The linear classifier.
    """

    stem: ConvNorm
    blocks: list[InvertedResidual]
    top: ConvNorm
    dropout: nn.Dropout
    head: nn.Linear

    def features(self, x: Array) -> Array:
        """Return the pooled `[batch, features]` that the head reads."""
        x = _relu6(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return global_average(_relu6(self.top(x)))

    def forward(self, x: Array) -> Array:
        return self.head(self.dropout(self.features(x)))


class MobileNetConfig(ImageModelConfig):
    """MobileNet v2. The defaults are for ImageNet.

    Attributes:
        stem: `"small"` leaves out the first two halvings of the image, which `"imagenet"` has. By
            default, `"small"` if a side of `input_shape` is under 64.
        width_multiplier: Scales the number of channels, which is then rounded to a multiple of 8.
        dropout: The dropout probability before the head.
    """

    width_multiplier: PositiveFloat = 1.0
    dropout: FractionBelowOne = 0.2

    def init(self, key: Array) -> MobileNet:
        """Return a `MobileNet`, with weights drawn from `key`."""
        keys, channels, is_small = keys_from(key), self._scaled(32), self._has_small_stem
        stem = conv_norm(next(keys), self.input_shape[0], channels, 3, 1 if is_small else 2)
        blocks = []
        for level, (expansion, width, count, first_stride) in enumerate(_STAGES):
            for stride in [1 if is_small and level == 1 else first_stride, *[1] * (count - 1)]:
                blocks.append(_block(keys, channels, self._scaled(width), expansion, stride))
                channels = self._scaled(width)
        features = max(1280, self._scaled(1280))
        top = conv_norm(next(keys), channels, features, 1)
        head = nn.LinearConfig(features, self.d_output).init(next(keys))
        return MobileNet(stem, blocks, top, nn.DropoutConfig(self.dropout).init(), head)

    def _scaled(self, channels: int) -> int:
        """Round to a multiple of 8, but lose no more than a tenth."""
        exact = channels * self.width_multiplier
        return 8 * max(math.floor(exact / 8 + 0.5), math.ceil(0.9 * exact / 8))


def _block(
    keys: Iterator[Array], inputs: int, outputs: int, expansion: int, stride: int
) -> InvertedResidual:
    hidden = inputs * expansion
    return InvertedResidual(
        expand=conv_norm(next(keys), inputs, hidden, 1) if expansion > 1 else None,
        depthwise=conv_norm(next(keys), hidden, hidden, 3, stride, groups=hidden),
        project=conv_norm(next(keys), hidden, outputs, 1),
        is_residual=(inputs, stride) == (outputs, 1),
    )
