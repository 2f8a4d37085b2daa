"""Interpolation and unfolding. Pixel shuffle trades channels for resolution."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import check_rank, operand
from burnjax.core import Module
from burnjax.nn.config import M, WeightlessConfig
from burnjax.nn.padding import ExplicitPadding2d, Pair, for_each_of
from burnjax.ops._internal import images, with_shape

Mode = Literal["nearest", "nearest_exact", "linear", "cubic", "lanczos"]

_OP_MODES = {"linear": "bilinear", "cubic": "bicubic", "lanczos": "lanczos3"}


class Interpolate1d(Module):
    """Resizes `[batch, channels, length]` to `[batch, channels, length']`.

    It is `Interpolate2d` with one spatial dim. `Interpolate1dConfig` describes the options.
    """

    output_size: int | None
    scale_factor: float | None
    mode: Mode
    align_corners: bool

    def forward(self, x: Array) -> Array:
        x = images("Interpolate1d", 1, x)
        length = self.output_size or _scaled(x.shape[2:], [self.scale_factor or 1])[0]
        return ops.squeeze_dim(_resize(self, ops.unsqueeze_dim(x, 2), [1, length]), 2)


class Interpolate2d(Module):
    """Resizes `[batch, channels, height, width]`, without antialiasing. PyTorch's `Upsample`.

    It calls `ops.interpolate`. `Interpolate2dConfig` describes the options.

    >>> nn.Interpolate2dConfig(scale_factor=2).init()(jnp.ones((1, 3, 2, 2))).shape
    (1, 3, 4, 4)
    """

    output_size: tuple[int, int] | None
    scale_factor: tuple[float, float] | None
    mode: Mode
    align_corners: bool

    def forward(self, x: Array) -> Array:
        x = images("Interpolate2d", 2, x)
        size = self.output_size or _scaled(x.shape[2:], self.scale_factor or (1, 1))
        return _resize(self, x, size)


def _scaled(size: Sequence[int], factors: Sequence[float]) -> list[int]:
    scaled = [math.floor(length * factor) for length, factor in zip(size, factors, strict=True)]
    if 0 in scaled:
        raise ValueError(
            f"Interpolate got input of size {tuple(size)}, of which the scale factor "
            f"{tuple(factors)} leaves nothing. Use a larger input or factor."
        )
    return scaled


def _resize(layer: Interpolate1d | Interpolate2d, x: Array, size: Sequence[int]) -> Array:
    mode = _OP_MODES.get(layer.mode, layer.mode)
    return ops.interpolate(x, size, mode=mode, align_corners=layer.align_corners)


class _InterpolateConfig(WeightlessConfig[M]):
    """What both configs share.

    Attributes:
        output_size: The output's size. Set either this or `scale_factor`.
        scale_factor: Gives an output of `floor(size * scale_factor)`.
        mode: `"nearest"`, `"nearest_exact"` (which goes by the pixels' centers), `"linear"`
            (bilinear in 2-D), `"cubic"` (bicubic) or `"lanczos"`.
        align_corners: Whether the first and last outputs lie on the first and last inputs.
            Both nearest modes ignore it. PyTorch's default is false.
    """

    output_size: Any = None
    scale_factor: Any = None
    mode: Mode = "nearest"
    align_corners: bool = True

    @model_validator(mode="after")
    def _check_one_size(self) -> Self:
        if (self.output_size is None) == (self.scale_factor is None):
            raise ValueError(
                f"output_size is {self.output_size} and scale_factor is {self.scale_factor}, but "
                "exactly one should be set."
            )
        return self


class Interpolate1dConfig(_InterpolateConfig[Interpolate1d]):
    """Builds an `Interpolate1d`."""

    output_size: PositiveInt | None = None
    scale_factor: PositiveFloat | None = None


class Interpolate2dConfig(_InterpolateConfig[Interpolate2d]):
    """Builds an `Interpolate2d`. A size or a factor is one number, or `(height, width)`."""

    output_size: Pair | None = None
    scale_factor: Annotated[tuple[PositiveFloat, PositiveFloat], for_each_of(2)] | None = None


class Unfold4d(Module):
    """Makes a column of each sliding window: im2col, or PyTorch's `Unfold`.

    Maps `[batch, channels, height, width]` to
    `[batch, channels * kernel_height * kernel_width, windows]`.
    """

    kernel_size: Pair
    stride: Pair
    dilation: Pair
    padding: ExplicitPadding2d

    def forward(self, x: Array) -> Array:
        return ops.unfold4d(
            x, self.kernel_size, stride=self.stride, padding=self.padding, dilation=self.dilation
        )


class _WindowsConfig(WeightlessConfig[M]):
    """What unfolding and folding share. Each declares its own fields, since their order differs.

    Attributes:
        kernel_size: The size of each window.
        stride: The step from one window to the next.
        dilation: The distance between the values that a window reads.
        padding: Zeros around the image: one int, or an int or `(before, after)` for each spatial
            dim.
    """


class Unfold4dConfig(_WindowsConfig[Unfold4d]):
    """Builds an `Unfold4d`. A size is one int, or `(height, width)`."""

    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: ExplicitPadding2d = 0


class Fold4d(Module):
    """Adds sliding windows up into an image: col2im, or PyTorch's `Fold`.

    Maps `[batch, channels * kernel_height * kernel_width, windows]` to
    `[batch, channels, *output_size]`. It undoes an `Unfold4d` whose windows do not overlap.
    """

    output_size: Pair
    kernel_size: Pair
    stride: Pair
    dilation: Pair
    padding: ExplicitPadding2d

    def forward(self, x: Array) -> Array:
        sizes = self.output_size, self.kernel_size
        return ops.fold4d(
            x, *sizes, stride=self.stride, padding=self.padding, dilation=self.dilation
        )


class Fold4dConfig(_WindowsConfig[Fold4d]):
    """Builds a `Fold4d`. A size is one int, or `(height, width)`.

    Attributes:
        output_size: The image's size, without its padding.
    """

    output_size: Pair
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: ExplicitPadding2d = 0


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
