"""Batching a dataset in a reproducible order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax.data.datasets import ArrayDataset, Dataset


class DataLoader:
    """Yields batches of NumPy arrays, in an order that depends only on `seed` and the epoch.

    Items are arrays, or tuples or dicts of arrays, and a batch stacks them. The last batch may be
    short. `transform` is applied to each batch. Each `iter` starts the next epoch.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if isinstance(dataset, tuple | dict):
            raise TypeError(
                f"DataLoader got a {type(dataset).__name__}, but expected a dataset of items. "
                "Wrap whole columns, as in data.ArrayDataset(inputs, targets)."
            )
        for name, value, least in (("batch_size", batch_size, 1), ("seed", seed, 0)):
            if not isinstance(value, int | np.integer) or value < least:
                raise ValueError(
                    f"DataLoader got {name}={value!r}, but expected an int >= {least}."
                )
        self.dataset, self.batch_size = dataset, batch_size
        self._shuffle, self._seed, self._transform = shuffle, seed, transform
        self._epochs_started = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        self._epochs_started += 1
        return self.epoch(self._epochs_started - 1)

    def epoch(self, index: int, skip: int = 0) -> Iterator[Any]:
        """Yield the batches of one epoch, counted from 0, without its first `skip` batches."""
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, index]).shuffle(order)
        for start in range(skip * self.batch_size, len(order), self.batch_size):
            batch = self._gather(order[start : start + self.batch_size])
            yield batch if self._transform is None else self._transform(batch)

    def _gather(self, indices: NDArray[np.intp]) -> Any:
        if type(self.dataset) in (ArrayDataset, np.ndarray):  # A subclass may want single items.
            return self.dataset[indices]  # type: ignore[index]
        items = [self.dataset[index] for index in indices.tolist()]
        return jax.tree.map(lambda *rows: np.stack(rows), *items, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float) or _is_list_of_numbers(item) for item in value
    )
