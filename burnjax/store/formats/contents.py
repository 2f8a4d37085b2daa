"""What every reader returns, and the guards that they share."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.records import Record

Layout = Literal["burn", "pytorch", "flax"]

FORMAT_VERSION = 1
_VERSION_KEY, _CHECKSUM_KEY = "burnjax_format", "burnjax_crc32"
_MAX_VALUES_IN_A_TREE = 10**6


class Contents(NamedTuple):
    tensors: Record
    layout: str | None  # None if the file does not say.


def max_expanded_bytes(path: Path) -> int:
    """Weights compress a few times at best, whereas a hostile file can a thousand times."""
    return 64 * 2**20 + 50 * path.stat().st_size


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} expands past the limit of {max_expanded_bytes(path):,} bytes, which is 64 MiB "
        "and 50 times its size. If you trust it, store it without compression."
    )


def checked_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and n >= 0 for n in sizes):
        raise ValueError(f"{name!r} has the sizes {sizes!r:.60}")
    return tuple(sizes)


def from_bytes(name: str, data: Any, shape: Any, dtype: DTypeLike) -> NDArray[Any]:
    shape, dtype = checked_sizes(name, shape), np.dtype(dtype)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name!r} has {len(data):,} bytes for {dtype} of shape {shape!s:.60}")
    return np.frombuffer(data, dtype).reshape(shape)


def named_leaves(tree: Any, is_leaf: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `is_leaf` picks from nested dicts and lists, under its dotted path, in order."""
    seen: set[str] = set()
    budget = _MAX_VALUES_IN_A_TREE  # A pickle can hold one list many times, or inside itself.

    def walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise ValueError(f"it holds over {_MAX_VALUES_IN_A_TREE:,} values")
        if is_leaf(value):
            if (name := ".".join(path)) in seen:
                raise ValueError(f"it holds {name!r} twice")
            seen.add(name)
            yield name, value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(item, (*path, str(key)))

    return walk(tree, ())


def marked(tensors: Record, metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata with burnjax's version and a checksum."""
    marks = {"producer": "burnjax", _VERSION_KEY: str(FORMAT_VERSION), **metadata}
    return {**marks, _CHECKSUM_KEY: _checksum(tensors, marks)}


def check_marks(path: Path, tensors: Record, metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION_KEY, str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version:.20}, but this burnjax reads version "
            f"{FORMAT_VERSION}. Upgrade burnjax."
        )
    marks = dict(metadata)
    if (stated := marks.pop(_CHECKSUM_KEY, None)) and stated != _checksum(tensors, marks):
        raise InputError(
            f"{path} does not match its checksum, so it is damaged. If another program changed it "
            f"on purpose, remove {_CHECKSUM_KEY!r} from its metadata."
        )


def _checksum(tensors: Record, metadata: Mapping[str, str]) -> str:
    crc = 0
    for key in sorted(metadata):
        crc = zlib.crc32(f"{key}={metadata[key]}\n".encode(), crc)
    for name in sorted(tensors):
        array = tensors[name]
        crc = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}\n".encode(), crc)
        crc = zlib.crc32(np.ravel(array).view(np.uint8).data, crc)
    return f"{crc:08x}"
