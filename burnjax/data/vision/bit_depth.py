"""Pixels of more than 8 bits, which Pillow's conversions would clip or round."""

import re
import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

# 8 is uint8. 16 is float32 from 0 to 255. 32 is float32 as stored, which has no known range.
Depth = Literal[8, 16, 32]

_COLOUR_16 = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_UNSIGNED, _WHITE_IS_ZERO, _PLANAR = (1,), 0, 2  # Values of TIFF's tags.


def deep_pixels(image: Any) -> tuple[NDArray[np.float32], Depth] | None:
    """Return upright, opaque `[height, width, 1 or 3]` pixels, unless 8 bits hold them.

    The image must not have been loaded yet.
    """
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        return _as_stored(image, tags), 32
    if image.mode.startswith("I"):
        values = _upright(image)[..., None]
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            values = white - values
    elif found := _colour(image, tags):
        values, white = found
    else:
        return None
    if white == 65_535 and not (values % 257).any():  # 8 bits, which were saved as 16.
        return None
    pixels = values.astype(np.float32)
    if (key := image.info.get("transparency")) is not None:
        pixels[(values == np.array(key, ndmin=3)).all(-1)] = white
    if pixels.shape[-1] in (2, 4):
        alpha = pixels[..., -1:] / white
        pixels = pixels[..., :-1] * alpha + white * (1 - alpha)
    return pixels / np.float32(white / 255), 16


def resized(pixels: NDArray[np.float32], shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Convert `[height, width, 1 or 3]` pixels as Pillow converts 8 bits, but with no rounding."""
    channels, height, width = shape
    if channels < pixels.shape[-1]:
        pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601 luma.
    bands = map(Image.fromarray, np.moveaxis(pixels, -1, 0))
    small = [np.asarray(x.resize((width, height), Image.Resampling.BILINEAR)) for x in bands]
    return np.array(small * (channels // len(small)))


def _upright(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _as_stored(image: Image.Image, tags: Any) -> NDArray[np.float32]:
    values = _upright(image)
    if image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)  # Pillow has only signed ones.
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are NaN or infinite; fill them")
    return values.astype(np.float32)[..., None]


def _colour(image: Any, tags: Any) -> tuple[NDArray[Any], int] | None:
    """Return 16-bit colours, and white.

    Pillow keeps a sample's high byte. Told that the byte order is the other, it keeps the low one.
    """
    if not image.tile:
        return None
    tile, file, white = image.tile[0], image.fp, 65_535
    layout = tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args
    if tile.codec_name.startswith("ppm") and image.mode == "RGB" and tile.args[-1] > 255:
        if tile.codec_name == "ppm_plain":
            raise ValueError("its 16-bit colours are written as text; save it as PNG")
        file.seek(tile.offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return values.reshape(image.height, image.width, 3), tile.args[-1]
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _PLANAR
    if is_planar and 16 in tags.get(ExifTags.Base.BitsPerSample, ()):
        raise ValueError("its 16-bit colours lie in separate planes; save it as PNG")
    if not (match := _COLOUR_16.fullmatch(str(layout))):
        return None

    def unpacked(rawmode: str) -> NDArray[Any]:
        again: Any = Image.open(file, formats=[image.format])
        again.tile = [
            x._replace(args=(rawmode, *x.args[1:]) if isinstance(x.args, tuple) else rawmode)
            for x in again.tile
        ]
        return _upright(again).astype(np.uint16)

    if match[1] == "LA":  # Its four bytes fit in one pixel.
        both = unpacked("RGBA")
        return both[..., ::2] << 8 | both[..., 1::2], white
    is_big = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    return unpacked(match[0]) << 8 | unpacked(f"{match[1]};16{'L' if is_big else 'B'}"), white
