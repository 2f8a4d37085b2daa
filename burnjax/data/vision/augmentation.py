"""Random changes to images, for training."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from burnjax.core import Config, InputError


class Augmentation(Config):
    """A `DataLoader`'s `augment` for `[channels, height, width]` images. All is off by default.

    An item is an image, or a tuple that starts with one. Shape and dtype stay, and pixels that
    are padded or cut out are 0.
    """

    crop: NonNegativeInt = Field(
        default=0,
        description="Pad each side by this many pixels, then crop back to size at a random place.",
    )
    flip: bool = Field(default=False, description="Mirror half of the images left to right.")
    cutout: NonNegativeInt = Field(
        default=0,
        description="Blank a square with sides of this many pixels, centred on a random pixel.",
    )

    def __call__(self, item: Any, rng: np.random.Generator) -> Any:
        """Return the item with an augmented copy of its image, drawing from `rng`."""
        if isinstance(item, tuple):
            return (self(item[0], rng), *item[1:])
        image = np.asarray(item)
        self._check(image)
        _, height, width = image.shape
        # Always five draws, so that turning one change on leaves the others as they were.
        down, right, flip, row, column = rng.random(5).tolist()
        shifts = (int(draw * (2 * self.crop + 1)) - self.crop for draw in (down, right))
        image = _shifted(image, *shifts)
        if self.flip and flip < 0.5:
            image = image[:, :, ::-1]
        if self.cutout:
            top, left = int(row * height) - self.cutout // 2, int(column * width) - self.cutout // 2
            image[:, max(top, 0) : top + self.cutout, max(left, 0) : left + self.cutout] = 0
        return image

    def _check(self, image: NDArray[Any]) -> None:
        if image.ndim != 3:
            raise InputError(
                f"Augmentation got an item of shape {image.shape}, but expected an image of "
                "(channels, height, width), or a tuple that starts with one."
            )
        for name, pixels in (("crop", self.crop), ("cutout", self.cutout)):
            if pixels >= (side := min(image.shape[1:])):
                raise InputError(
                    f"Augmentation got {name}={pixels}, which could blank a whole image of shape "
                    f"{image.shape}. Expected less than {side}, and the channels first."
                )


def _shifted(image: NDArray[Any], down: int, right: int) -> NDArray[Any]:
    """Return a moved copy, which is what padding and then cropping comes to."""
    _, height, width = image.shape
    moved = np.zeros_like(image)
    moved[:, _overlap(height, down), _overlap(width, right)] = image[
        :, _overlap(height, -down), _overlap(width, -right)
    ]
    return moved


def _overlap(size: int, shift: int) -> slice:
    return slice(max(shift, 0), size + min(shift, 0))
