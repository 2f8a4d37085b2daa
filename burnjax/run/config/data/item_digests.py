"""Hashes of the datasets that a user's function returns. Runs store them, so they never change."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from burnjax.run.provenance import digest
from burnjax.train._internal import checksum_in_memory, item_arrays, sample_of

_FEW_ITEMS, _MAX_ITEMS = 32, 20_000  # Of a split.


def split_digests(sets: Mapping[str, Any]) -> dict[str, str]:
    """Hash each split's items. If they are too many or random, hash what it holds in memory too."""
    found = {}
    for name, dataset in sets.items():
        if not len(dataset):
            continue
        sample = sample_of(dataset, _MAX_ITEMS)
        first, again = (digest(item_arrays(dataset, sample)) for _ in range(2))
        if first == again:
            found[f"{name} items"] = first
        if (first != again or len(dataset) > len(sample)) and (held := checksum_in_memory(dataset)):
            found[f"{name} in memory"] = f"crc32:{held:08x}"
    return found


def sample_digest(contents: list[Any], sets: Mapping[str, Any]) -> str | None:
    """Hash a few items, unless they are random. The runs of burnjax 0.2.0 stored only this."""

    def read() -> str:
        items = (x[index] for x in sets.values() for index in sample_of(x, _FEW_ITEMS))
        arrays = (np.asarray(leaf) for item in items for leaf in jax.tree.leaves(item))
        return digest([*contents, *(array for array in arrays if not array.dtype.hasobject)])

    return first if (first := read()) == read() else None
