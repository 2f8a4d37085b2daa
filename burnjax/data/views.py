"""Views of datasets. Each reads an item only when asked for it."""

import bisect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from burnjax.data.collate import batch_reader, stack
from burnjax.data.datasets import Dataset, SelectionDataset, check_dataset, check_index, check_ints
from burnjax.data.sampler import permutation


class MapperDataset:
    """Applies a function lazily: item `i` is `function(dataset[i])`, computed at each access."""

    def __init__(self, dataset: Dataset, function: Callable[[Any], Any]) -> None:
        check_dataset(self, dataset)
        self.dataset, self.function = dataset, function

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.dataset[check_index(self, index)])


class ShuffledDataset(SelectionDataset):
    """Every item once, in an order that `seed` decides."""

    def __init__(self, dataset: Dataset, seed: int = 0) -> None:
        check_ints(self, 0, seed=seed)
        super().__init__(dataset, permutation(len(dataset), np.random.default_rng(seed)))


class PartialDataset(SelectionDataset):
    """The slice `[start:stop]` of a dataset. `stop` defaults to its length."""

    def __init__(self, dataset: Dataset, start: int, stop: int | None = None) -> None:
        stop = len(dataset) if stop is None else stop
        if not 0 <= start <= stop <= len(dataset):
            raise IndexError(
                f"PartialDataset got start={start} and stop={stop}, but expected "
                f"0 <= start <= stop <= {len(dataset)}."
            )
        super().__init__(dataset, range(start, stop))

    @staticmethod
    def split(dataset: Dataset, parts: int) -> list["PartialDataset"]:
        """Cut a dataset into consecutive parts, whose lengths differ by at most one."""
        check_ints("PartialDataset.split", 1, parts=parts)
        edges = (len(dataset) * part // parts for part in range(parts + 1))
        return [PartialDataset(dataset, *ends) for ends in itertools.pairwise(edges)]


class SamplerDataset(SelectionDataset):
    """A random sample of a dataset. It is drawn once, so every epoch sees the same items.

    Args:
        dataset: The dataset to sample from.
        size: The number of items to draw, which may exceed the dataset's length.
        replacement: Whether to sample with replacement. Without, an item repeats only after all
            have been drawn.
        seed: Seeds the sample.
    """

    def __init__(
        self, dataset: Dataset, size: int, *, replacement: bool = True, seed: int = 0
    ) -> None:
        check_ints(self, 1, size=size)
        check_ints(self, 0, seed=seed)
        count, rng = len(dataset), np.random.default_rng(seed)
        if count == 0:
            raise ValueError("SamplerDataset got an empty dataset, but expected items to draw.")
        rounds = [size] if replacement else [min(count, n) for n in range(size, 0, -count)]
        drawn = [rng.choice(count, each, replace=replacement) for each in rounds]
        super().__init__(dataset, np.concatenate(drawn))


class ComposedDataset:
    """The concatenation of several datasets, like PyTorch's `ConcatDataset`."""

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        self.datasets = tuple(datasets)
        for dataset in self.datasets:
            check_dataset(self, dataset)
        self._starts = [0, *itertools.accumulate(map(len, self.datasets))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = check_index(self, index)
        part = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[part][index - self._starts[part]]


class WindowsDataset:
    """Sliding windows over a dataset, as for a time series.

    Item `i` is the `size` consecutive items from `i * stride` on, stacked as `[size, ...]`.

    Example:
        >>> [window.tolist() for window in data.WindowsDataset(range(5), 3, stride=2)]
        [[0, 1, 2], [2, 3, 4]]
    """

    def __init__(self, dataset: Dataset, size: int, stride: int = 1) -> None:
        check_dataset(self, dataset)
        check_ints(self, 1, size=size, stride=stride)
        self.dataset, self.size, self.stride = dataset, size, stride

    def __len__(self) -> int:
        return len(range(0, len(self.dataset) - self.size + 1, self.stride))

    def __getitem__(self, index: int) -> Any:
        indices = check_index(self, index) * self.stride + np.arange(self.size)
        if read := batch_reader(self.dataset):
            return read(indices)
        return stack([self.dataset[each] for each in indices.tolist()], indices)
