"""Which items make up each batch of an epoch."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax.data.datasets import Indices

# Items are sorted by length within this many batches. More pads less, but shuffles less.
_BATCHES_PER_BUCKET = 50
_ROUNDS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Batches(Sequence[Indices]):
    """An order cut into batches on demand, since an array for each would outweigh the order."""

    order: "Indices | range | LazyPermutation"
    batch_size: int
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> Indices: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return dataclasses.replace(self, numbers=self.numbers[index])
        start = self.numbers[index] * self.batch_size
        return np.array(self.order[start : start + self.batch_size], np.intp)


class LazyPermutation:
    """A shuffle of `range(count)` that takes neither time nor memory until it is sliced.

    It is a Feistel network, applied again to each number until that lies below `count`.
    """

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self._count, self._half = count, (count.bit_length() + 1) // 2
        self._keys = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64)

    def __getitem__(self, span: slice) -> Indices:
        numbers = self._shuffled(np.arange(*span.indices(self._count), dtype=np.uint64))
        while (is_past := numbers >= self._count).any():
            numbers[is_past] = self._shuffled(numbers[is_past])
        return numbers.astype(np.intp)

    def _shuffled(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left, right = np.divmod(numbers, 2**self._half)
        for key in self._keys:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)  # The factors of SplitMix64.
            mixed = (mixed ^ mixed >> 31) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ mixed >> (64 - self._half)
        joined: NDArray[np.uint64] = left << self._half | right
        return joined


def permutation(count: int, rng: np.random.Generator | None) -> Indices:
    """Return the numbers below `count`, in the smallest dtype. `rng` shuffles them."""
    order = np.arange(count, dtype=np.min_scalar_type(count))
    if rng is not None:
        rng.shuffle(order)
    return order


def epoch_order(
    count: int, batch_size: int, rng: np.random.Generator | None, lengths: ArrayLike | None
) -> Indices | range:
    if lengths is None:
        return range(count) if rng is None else permutation(count, rng)
    order, lengths = permutation(count, rng), np.asarray(lengths)
    # The short batch stays unsorted, or dropping it would always drop long items.
    full = order[: count - count % batch_size]
    size = batch_size * _BATCHES_PER_BUCKET
    for start in range(0, len(full), size):
        bucket = full[start : start + size]
        bucket[:] = bucket[np.argsort(lengths[bucket], kind="stable")]
    if rng is not None:
        rng.shuffle(full.reshape(-1, batch_size))
    return order
