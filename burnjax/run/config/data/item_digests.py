"""Hashes of the datasets that a user's function returns. Runs store them, so they never change."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax.run.provenance import digest
from burnjax.train._internal import checksum_in_memory

_MIN_ITEMS, _MAX_ITEMS, _MAX_BYTES = 32, 20_000, 2**26  # Of a split.


def split_digests(sets: Mapping[str, Any]) -> dict[str, str]:
    """Hash each split's items. If they are too many or random, hash what it holds in memory too."""
    found = {}
    for name, dataset in sets.items():
        if not len(dataset):
            continue
        size = sum(array.nbytes for array in _arrays(dataset, [0]))
        count = min(max(_MAX_BYTES // (size or 1), _MIN_ITEMS), _MAX_ITEMS)
        first, again = (digest(_arrays(dataset, _spaced(dataset, count))) for _ in range(2))
        if first == again:
            found[f"{name} items"] = first
        if (first != again or len(dataset) > count) and (held := checksum_in_memory(dataset)):
            found[f"{name} in memory"] = f"crc32:{held:08x}"
    return found


def sample_digest(contents: list[Any], sets: Mapping[str, Any]) -> str | None:
    """Hash a few items, unless they are random. The runs of burnjax 0.2.0 stored only this."""

    def read() -> str:
        items = (x[index] for x in sets.values() if len(x) for index in _spaced(x, _MIN_ITEMS))
        arrays = (np.asarray(leaf) for item in items for leaf in jax.tree.leaves(item))
        return digest([*contents, *(array for array in arrays if not array.dtype.hasobject)])

    return first if (first := read()) == read() else None


def _spaced(dataset: Any, count: int) -> list[int]:
    return [*np.unique(np.linspace(0, len(dataset) - 1, count, dtype=int)).tolist()]


def _arrays(dataset: Any, indices: Iterable[int]) -> Iterator[NDArray[Any]]:
    for index in indices:
        item = dict(x) if isinstance(x := dataset[index], Mapping) else x
        arrays = map(np.asarray, jax.tree.leaves(item, is_leaf=_is_row))
        yield from (array for array in arrays if not array.dtype.hasobject)


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} <= {int, float}
