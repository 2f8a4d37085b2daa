"""Datasets held in memory."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Dataset(Protocol):
    """Anything with a length and integer indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class ArrayDataset:
    """Arrays of one length. Indexing gives a tuple with that row, or those rows, of each."""

    def __init__(self, *arrays: ArrayLike) -> None:
        self.arrays: tuple[NDArray[Any], ...] = tuple(np.asarray(array) for array in arrays)
        lengths = {array.shape[:1] for array in self.arrays}
        if len(lengths) != 1 or () in lengths:
            raise ValueError(
                f"ArrayDataset got arrays of shapes {[array.shape for array in self.arrays]}, "
                "but expected one or more with the same number of rows."
            )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int | slice | NDArray[Any]) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.arrays)


@dataclass(frozen=True)
class LabelledImages:
    """Sets of `(image, label)`. An image is `[channels, height, width]`, with unscaled pixels."""

    train: ArrayDataset
    test: ArrayDataset | None
    classes: tuple[str, ...]


def stratified_split(
    labels: ArrayLike, fraction: float, seed: int = 0
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices to keep, and those of about `fraction` of each class to hold out.

    Each class keeps at least one item.
    """
    if not 0 <= fraction < 1:
        raise ValueError(f"Got the fraction {fraction}, but expected at least 0 and less than 1.")
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Rounding the running total keeps small classes from all rounding the same way.
    shares = np.minimum(np.diff(np.round(np.cumsum(sizes) * fraction), prepend=0), sizes - 1)
    by_class = np.lexsort((np.random.default_rng(seed).permutation(len(classes)), classes))
    place_in_class = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = place_in_class < np.repeat(shares, sizes)
    return np.sort(by_class[~held]), np.sort(by_class[held])
