"""Checksums of arrays, and of the data that a loader holds in memory. Checkpoints store them."""

import contextlib
import mmap
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.streams import is_stream
from burnjax.core.memory_maps import release_pages
from burnjax.data import TableDataset

_LIBRARIES = ("burnjax.data.", "torch.utils.data.")
# Where their loaders and datasets keep their data, or another dataset.
_FIELDS = ("dataset", "datasets", "arrays", "tensors", "tokens", "labels", "indices", "lengths")
_PLAIN = {bool, int, float, str, bytes, range}
_CHUNK_BYTES, _CHUNK_ROWS = 2**24, 1024
_MIN_ITEMS, _MAX_ITEMS, _MAX_BYTES = 32, 256, 2**26


def checksum_of_arrays(arrays: Iterable[Any], start: int = 0) -> int:
    for array in arrays:
        start = zlib.crc32(np.asarray(array).tobytes(), start)
        release_pages()
    return start


def checksum_in_memory(loader: Any) -> int | None:
    """Return None if it holds no data that can be read without running the user's code."""
    return checksum_of_arrays(_chunks(loader)) or None


def checksum_of_items(loader: Any) -> int | None:
    """Read some items from all over a loader's dataset, which may compute them or load them."""
    dataset: Any = getattr(loader, "dataset", None)
    # PyTorch's workers would inherit any file that an item opens in this process.
    has_workers = getattr(loader, "num_workers", 0) != 0
    if has_workers or not _is_from_a_library(loader) or is_stream(dataset):
        return None
    try:
        return checksum_of_arrays(item_arrays(dataset, sample_of(dataset, _MAX_ITEMS))) or None
    except Exception:  # Its sampler gives other indices, or training will raise it in its place.
        return None


def sample_of(dataset: Any, max_items: int) -> list[int]:
    """Return evenly spaced indices, fewer if the first item is large."""
    if not len(dataset):
        return []
    size = sum(array.nbytes for array in item_arrays(dataset, [0]))
    count = min(max(_MAX_BYTES // (size or 1), _MIN_ITEMS), max_items)
    return [*np.unique(np.linspace(0, len(dataset) - 1, count, dtype=int)).tolist()]


def item_arrays(dataset: Any, indices: Iterable[int]) -> Iterator[NDArray[Any]]:
    for index in indices:
        item = dict(x) if isinstance(x := dataset[index], Mapping) else x
        arrays = map(np.asarray, jax.tree.leaves(item, is_leaf=_is_row))
        yield from (array for array in arrays if not array.dtype.hasobject)


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and {*map(type, value)} <= {int, float}


def _is_from_a_library(source: Any) -> bool:
    return any(x.__module__.startswith(_LIBRARIES) for x in type(source).__mro__)


def _chunks(source: Any) -> Iterator[Any]:
    if isinstance(source, list | tuple):
        if {*map(type, source)} <= _PLAIN:  # At once, since it may be a long row of tokens.
            yield ascii(list(source)).encode()
        else:
            yield from (chunk for part in source for chunk in _chunks(part))
    elif type(source) in _PLAIN:
        yield ascii(source).encode()
    elif isinstance(source, dict):
        yield from _chunks([source[key] for key in sorted(source, key=str)])
    elif isinstance(source, np.generic) or hasattr(source, "__dlpack__"):
        with contextlib.suppress(TypeError, RuntimeError):  # Such as PyTorch's tensor on a GPU.
            yield from _array_chunks(np.atleast_1d(source))
    elif isinstance(source, TableDataset):
        for at in range(0, len(source), _CHUNK_ROWS):
            yield from _chunks(source.batch(np.arange(at, min(at + _CHUNK_ROWS, len(source)))))
    elif _is_from_a_library(source):
        yield from (chunk for name in _FIELDS for chunk in _chunks(vars(source).get(name)))


def _array_chunks(array: NDArray[Any]) -> Iterator[Any]:
    if array.dtype.hasobject:
        yield from _chunks(array.tolist())
    elif array.nbytes and not _is_memory_mapped(array):
        rows = 1 + _CHUNK_BYTES * len(array) // array.nbytes
        yield from (array[at : at + rows] for at in range(0, len(array), rows))


def _is_memory_mapped(array: Any) -> bool:
    base = getattr(array, "base", None)
    return base is not None and (isinstance(base, mmap.mmap) or _is_memory_mapped(base))
