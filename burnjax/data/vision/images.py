"""Decoding image files, through Pillow."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from burnjax.core import InputError
from burnjax.data.datasets import Indices, check_index
from burnjax.data.vision.bit_depth import Depth, deep_pixels, resized

MAX_PIXELS = 80_000_000
MAX_CACHED_BYTES = 2**29

# Only these decoders see a file, whatever it holds. Some others start outside programs.
_SUFFIXES = {
    "PNG": ".png",
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "PPM": ".pbm .pgm .ppm .pnm",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "AVIF": ".avif",
}
SUFFIXES = tuple(" ".join(_SUFFIXES.values()).split())
_TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels, which is the limit"
_FILES_PER_TASK = 256

Shape = tuple[int, int, int]


class ImageDataset:
    """Image files, decoded on first access. Up to 512 MiB of images are then cached in memory.

    An item is `([channels, height, width], int32 label)`, or without labels the image alone.

    Args:
        paths: The image files.
        shape: `(channels, height, width)`, with 1 or 3 channels. Images are resized to it, without
            keeping their aspect ratio.
        labels: `[len(paths)]` class indices, `[len(paths), ...]` other targets, or None.
        depth: With 8, pixels are uint8. With 16, they are float32 from 0 to 255, which keeps all
            16 bits. With 32, they are float32 as stored. By default, the least that loses nothing.
        decode: `decode(path)` gives an image of that shape and depth, in place of the resizing.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        shape: Shape,
        labels: NDArray[Any] | None = None,
        depth: Depth | None = None,
        decode: Callable[[Path], NDArray[Any]] | None = None,
    ) -> None:
        self.paths, self.shape, self.labels = tuple(paths), shape, labels
        self.depth = depth or common_depth(inspect_images(paths))
        self._decode = decode or functools.partial(_decode, shape=shape, depth=self.depth)
        dtype = np.dtype(np.uint8 if self.depth == 8 else np.float32)
        fits = len(paths) * math.prod(shape) * dtype.itemsize <= MAX_CACHED_BYTES
        self._cache = np.empty(((capacity := len(paths) * fits), *shape), dtype)
        self._is_cached = np.zeros(capacity, bool)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        index = check_index(self, index)
        image = self._images(np.array([index]))[0]
        return image if self.labels is None else (image, self.labels[index])

    def batch(self, indices: Indices) -> Any:
        """Return `[batch, channels, height, width]` images, with `[batch]` labels if any."""
        images = self._images(indices)
        return images if self.labels is None else (images, self.labels[indices])

    def _images(self, indices: Indices) -> NDArray[Any]:
        if not len(self._cache):
            decoded = [self._decode(self.paths[index]) for index in indices]
            return np.array(decoded, self._cache.dtype)
        for index in indices[~self._is_cached[indices]]:
            self._cache[index] = self._decode(self.paths[index])
            self._is_cached[index] = True
        return self._cache[indices]


class ImageInfo(NamedTuple):
    size: tuple[int, int]  # The height and width, once upright.
    is_grey: bool
    depth: Depth
    path: Path


def common_depth(infos: Sequence[ImageInfo], trained: Depth | None = None) -> Depth:
    """Return the depth of a trained model, or else the least that holds all the images."""
    depth = trained or max((info.depth for info in infos), default=8)
    for info in infos:
        if (info.depth == 32) != (depth == 32):
            kinds = ["8- or 16-bit", "signed, 32-bit or float"][:: -1 if depth == 32 else 1]
            deepest = max(infos, key=lambda each: each.depth)
            other = "the model was trained on" if trained else f"{deepest.path} has"
            raise InputError(
                f"{info.path} has {kinds[1]} pixels, but {other} {kinds[0]} ones, and the two have "
                "no common scale. Save all the images in one way."
            )
    return depth


def inspect_images(paths: Sequence[Path]) -> list[ImageInfo]:
    """Decode every image once, or raise an error that names all that cannot be read."""
    tasks = (paths[at : at + _FILES_PER_TASK] for at in range(0, len(paths), _FILES_PER_TASK))
    with warnings.catch_warnings(), ThreadPoolExecutor() as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our limit is lower.
        done = pool.map(lambda task: [_info_or_error(path) for path in task], tasks)
        results = list(itertools.chain.from_iterable(done))
    infos = [each for each in results if isinstance(each, ImageInfo)]
    if errors := [each for each in results if isinstance(each, str)]:
        summary = (
            f"{len(errors):,} of {len(paths):,} images cannot be read. Replace or remove them."
        )
        raise InputError("\n  ".join([summary, *errors]))
    return infos


def _info_or_error(path: Path) -> ImageInfo | str:
    try:
        with _opened(path) as image:
            if deep := deep_pixels(image):
                values, depth = deep
                return ImageInfo(
                    values.shape[:2], bool((values == values[..., :1]).all()), depth, path
                )
            width, height = image.size
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            if is_turned and image.format != "TIFF":  # Pillow gives a TIFF's size upright.
                width, height = height, width
            pixels = _in_8_bits(image, at_least=32)
    except InputError as error:
        return str(error)
    is_grey = pixels.mode == "L" or len({band.tobytes() for band in pixels.split()}) == 1
    return ImageInfo((height, width), is_grey, 8, path)


def _decode(path: Path, shape: Shape, depth: Depth) -> NDArray[Any]:
    channels, height, width = shape
    with _opened(path) as image:
        if depth > 8 and (deep := deep_pixels(image)):
            return resized(deep[0], shape)
        pixels = _in_8_bits(image, at_least=max(height, width))
    pixels = pixels.resize((width, height), Image.Resampling.BILINEAR)
    values = np.asarray(pixels.convert("L" if channels == 1 else "RGB"))
    return values.reshape(height, width, channels).transpose(2, 0, 1)


def read_rgb(path: Path) -> Image.Image:
    """Return the whole image upright. As in transformers, its alpha channel is dropped."""
    with _opened(path) as image:
        if image.mode.startswith(("I", "F")):
            return _in_8_bits(image, at_least=max(image.size)).convert("RGB")
        return ImageOps.exif_transpose(image).convert("RGB")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        with path.open("rb") as file, Image.open(file, formats=list(_SUFFIXES)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: {_TOO_LARGE}.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: it is damaged, or none of {', '.join(_SUFFIXES)}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many types on damaged files.
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}.") from None


def _in_8_bits(image: Image.Image, at_least: int) -> Image.Image:
    """Return the image upright, opaque, and in the mode L or RGB."""
    image.draft(None, (at_least, at_least))  # A JPEG decodes far faster at a fraction of its size.
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        values = np.asarray(image, np.uint32)  # Pillow's own conversion would clip at 255.
        values = np.where(values == image.info.get("transparency", -1), 65535, values)
        return Image.fromarray(((values + 128) // 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit pixels have no known range; save 8 or 16 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")
