"""Pixel shuffle: trading an image's channels for its resolution."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax._utils.checks import check_rank, operand
from burnjax.core import Module
from burnjax.nn.config import WeightlessConfig
from burnjax.ops._internal import with_shape


def _images(layer: str, x: Array) -> Array:
    x = operand(layer, x)
    check_rank(layer, "input", x, "batch", "channels", "height", "width")
    return x


class PixelShuffle(Module):
    """Moves `[batch, channels * r², height, width]` to `[batch, channels, height * r, width * r]`.

    Each run of `r²` channels fills an `r` by `r` block of pixels, row by row. After a convolution,
    it is the sub-pixel convolution of super-resolution. ONNX calls it depth to space.

    >>> nn.PixelShuffleConfig(2).init()(jnp.arange(4).reshape(1, 4, 1, 1)).tolist()
    [[[[0, 1], [2, 3]]]]
    """

    upscale_factor: int

    def forward(self, x: Array) -> Array:
        x, r = _images("PixelShuffle", x), self.upscale_factor
        (batch, _, height, width), (channels, extra) = x.shape, divmod(x.shape[1], r * r)
        if extra:
            raise ValueError(
                f"PixelShuffle got input of shape {x.shape}, but expected a multiple of {r * r} "
                f"channels on dim 1, the square of upscale_factor={r}."
            )
        blocks = ops.permute(
            with_shape(x, batch, channels, r, r, height, width), (0, 1, 4, 2, 5, 3)
        )
        return with_shape(blocks, batch, channels, height * r, width * r)


class PixelShuffleConfig(WeightlessConfig[PixelShuffle]):
    """Builds a `PixelShuffle`.

    Attributes:
        upscale_factor: Multiplies the height and the width.
    """

    upscale_factor: PositiveInt


class PixelUnshuffle(Module):
    """Undoes `PixelShuffle`: each `r` by `r` block of pixels becomes `r²` channels of one pixel."""

    downscale_factor: int

    def forward(self, x: Array) -> Array:
        x, r = _images("PixelUnshuffle", x), self.downscale_factor
        (height, width), extra = zip(*(divmod(side, r) for side in x.shape[2:]), strict=True)
        if any(extra):
            raise ValueError(
                f"PixelUnshuffle got input of shape {x.shape}, but expected a height and a width "
                f"that are multiples of downscale_factor={r}. Pad or crop the images."
            )
        batch, channels = x.shape[:2]
        blocks = ops.permute(
            with_shape(x, batch, channels, height, r, width, r), (0, 1, 3, 5, 2, 4)
        )
        return with_shape(blocks, batch, channels * r * r, height, width)


class PixelUnshuffleConfig(WeightlessConfig[PixelUnshuffle]):
    """Builds a `PixelUnshuffle`.

    Attributes:
        downscale_factor: Divides the height and the width.
    """

    downscale_factor: PositiveInt
