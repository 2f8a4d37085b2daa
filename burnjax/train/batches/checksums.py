"""Checksums of arrays, and of the data that a loader holds in memory. Checkpoints store them."""

import contextlib
import mmap
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.data import TableDataset

_LIBRARIES = ("burnjax.data.", "torch.utils.data.")
# Where their loaders and datasets keep their data, or another dataset.
_FIELDS = ("dataset", "datasets", "arrays", "tensors", "tokens", "labels", "indices", "lengths")
_PLAIN = {bool, int, float, str, bytes, range}
_CHUNK_BYTES, _CHUNK_ROWS = 2**24, 1024


def checksum_of_arrays(arrays: Iterable[Any], start: int = 0) -> int:
    for array in arrays:
        start = zlib.crc32(np.asarray(array).tobytes(), start)
    return start


def checksum_in_memory(loader: Any) -> int | None:
    """Return None if it holds no data that can be read without running the user's code."""
    return checksum_of_arrays(_chunks(loader)) or None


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
    elif any(x.__module__.startswith(_LIBRARIES) for x in type(source).__mro__):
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
