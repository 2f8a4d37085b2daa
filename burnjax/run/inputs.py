"""From a loaded data set to the batches that a model sees."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from burnjax.data import ArrayDataset, DataLoader, LabelledImages, stratified_split

_ROWS_AT_A_TIME = 4096


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """All that a prediction needs to know of the training data."""

    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    mean: float
    std: float

    @classmethod
    def measure(cls, images: NDArray[Any], classes: tuple[str, ...]) -> Self:
        mean = float(images.mean(dtype=np.float64))
        # In chunks, because a float copy of the whole set is several times its size.
        chunks = np.split(images, range(_ROWS_AT_A_TIME, len(images), _ROWS_AT_A_TIME))
        variance = sum(np.square(chunk - np.float64(mean)).sum() for chunk in chunks) / images.size
        return cls(images.shape[1:], classes, mean, float(np.sqrt(variance)) or 1.0)

    def __call__(self, batch: tuple[NDArray[Any], NDArray[Any]]) -> tuple[NDArray[Any], ...]:
        images, labels = batch
        return (images.astype(np.float32) - self.mean) / self.std, labels


def make_loaders(
    images: LabelledImages, valid_fraction: float, batch_size: int, seed: int
) -> tuple[dict[str, DataLoader], Preprocessing]:
    """Return a loader for each split that has rows. Scaling comes from the training rows alone."""
    kept, held = stratified_split(images.train.arrays[1], valid_fraction, seed)
    train, valid = ArrayDataset(*images.train[kept]), ArrayDataset(*images.train[held])
    preprocessing = Preprocessing.measure(train.arrays[0], images.classes)
    loaders = {
        split: DataLoader(
            rows, batch_size, shuffle=rows is train, seed=seed, transform=preprocessing
        )
        for split, rows in (("train", train), ("valid", valid), ("test", images.test))
        if rows
    }
    return loaders, preprocessing
