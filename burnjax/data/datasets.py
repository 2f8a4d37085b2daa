"""What a dataset is, the basic ones, and the checks that all share."""

import operator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.integer[Any]]
D = TypeVar("D")

# What people call each split, in the names of folders and arrays.
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Dataset(Protocol):
    """A map-style dataset: anything with a length and integer indexing.

    This is a protocol, so there is no need to subclass it. Lists, NumPy arrays and PyTorch's
    datasets all fit. An item is an array, or a tuple or dict of arrays.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class ArrayDataset:
    """A dataset of in-memory arrays, like PyTorch's `TensorDataset`.

    Args:
        *arrays: One or more `[rows, ...]` arrays, with the same number of rows.

    Attributes:
        arrays: Those arrays, as a tuple of NumPy arrays.

    Example:
        >>> dataset = data.ArrayDataset(np.zeros((5, 3)), np.arange(5))
        >>> inputs, target = dataset[2]
        >>> len(dataset), inputs.shape, int(target)
        (5, (3,), 2)
    """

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
        """Return a tuple with that row, or those rows, of each array."""
        return tuple(array[index] for array in self.arrays)


class SelectionDataset:
    """A subset of a dataset, like PyTorch's `Subset`: item `i` is `dataset[indices[i]]`.

    Args:
        dataset: The dataset to select from.
        indices: `[count]` indices from 0, which may repeat.
    """

    def __init__(self, dataset: Dataset, indices: ArrayLike) -> None:
        check_dataset(self, dataset)
        self.dataset = dataset
        self.indices: Indices | range
        if isinstance(indices, range):  # Kept as it is, since it takes no memory.
            self.indices, checked = indices, np.array([*indices[:1], *indices[-1:]])
        else:
            self.indices = checked = np.array(indices)
        if checked.ndim != 1 or (checked.size and checked.dtype.kind not in "iu"):
            raise TypeError(
                f"SelectionDataset got indices of {checked.dtype}{list(checked.shape)}, but "
                "expected a vector of ints. For a mask, pass np.flatnonzero(mask)."
            )
        if (wrong := checked[(checked < 0) | (checked >= len(dataset))]).size:
            raise IndexError(
                f"SelectionDataset got the index {wrong[0]}, but expected indices from 0 to "
                f"{len(dataset) - 1}."
            )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[check_index(self, index)])]


@dataclass(frozen=True)
class LabelledImages:
    """An image classification dataset in memory.

    Attributes:
        train: Items `(image, label)`. An image is `[channels, height, width]`, with unscaled
            pixels, and a label is an int32 index into `classes`.
        test: The test set, if there is one.
        classes: The class names.
    """

    train: ArrayDataset
    test: ArrayDataset | None
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Splits(Generic[D]):
    """The datasets that a file or folder holds.

    Attributes:
        train: The training set.
        valid: The validation set, if there is one.
        test: The test set, if there is one.
        classes: The class names, which labels index. Empty if the data names none.
        notes: Messages about what was skipped or converted.
    """

    train: D
    valid: D | None
    test: D | None
    classes: tuple[str, ...]
    notes: tuple[str, ...]


def stratified_split(
    labels: ArrayLike, fraction: float, seed: int = 0
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Split indices in two, so that each class has about the same share of both parts.

    Args:
        labels: `[count]` class labels.
        fraction: The share to hold out, at least 0 and below 1. Each class keeps at least one item.
        seed: Seeds the choice of items.

    Returns:
        The sorted indices to keep, and those to hold out.

    Example:
        >>> labels = np.array([0, 0, 0, 0, 1, 1])
        >>> train, valid = data.stratified_split(labels, 0.5)
        >>> labels[valid].tolist()
        [0, 0, 1]
    """
    if not 0 <= fraction < 1:
        raise ValueError(f"Got the fraction {fraction}, but expected at least 0 and less than 1.")
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Rounding the running total keeps small classes from all rounding the same way.
    shares = np.minimum(np.diff(np.round(np.cumsum(sizes) * fraction), prepend=0), sizes - 1)
    by_class = np.argsort(
        classes * len(classes) + np.random.default_rng(seed).permutation(len(classes))
    )
    place_in_class = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = place_in_class < np.repeat(shares, sizes)
    return np.sort(by_class[~held]), np.sort(by_class[held])


def check_dataset(owner: object, dataset: Any) -> None:
    given = f"{_name(owner)} got a {type(dataset).__name__}, but expected a dataset of items."
    if isinstance(dataset, tuple | dict):
        raise TypeError(f"{given} Wrap whole columns, as in data.ArrayDataset(inputs, targets).")
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"{given} It needs a length and indexing, as a list has.")


def check_ints(owner: object, minimum: int, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < minimum:
            raise ValueError(
                f"{_name(owner)} got {name}={value!r}, but expected an int >= {minimum}."
            )


def check_index(dataset: Dataset, index: int) -> int:
    """Return the index counted from the start. As in a list, a negative one counts from the end."""
    index, count = operator.index(index), len(dataset)
    if not -count <= index < count:
        raise IndexError(f"{_name(dataset)} got the index {index}, but has {count:,} items.")
    return index % count


def _name(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__
