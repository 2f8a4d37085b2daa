"""The files of a sharded checkpoint: each process writes its own part of the sharded arrays."""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.core.devices import to_numpy
from burnjax.core.memory_maps import release_pages
from burnjax.store._internal import read_tensors, write_tensors

SHARD_SUFFIX = r"\.shard-\d+-of-(\d+)-on-(\d+)"

_Box = tuple[tuple[int, int], ...]  # Where a part starts and ends in each dim.


@dataclasses.dataclass(frozen=True)
class Shards:
    """The parts of an array that this process holds, on the host."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    parts: dict[_Box, NDArray[Any]]
    to_write: frozenset[_Box] = frozenset()  # Of a part that several processes hold, one writes.

    @classmethod
    def copy_of(cls, array: Array) -> Self:
        own = [(_box(x.index, array.shape), x) for x in array.addressable_shards]
        parts = {box: to_numpy(x.data).copy() for box, x in dict(own).items()}
        first = frozenset(box for box, x in own if x.replica_id == 0)
        return cls(array.shape, array.dtype, parts, first)

    @classmethod
    def room_for(cls, shape: tuple[int, ...], dtype: np.dtype[Any], like: Array | None) -> Self:
        """Leave room for the parts that this process holds of `like`, if that has the shape."""
        if like is None or like.shape != shape:
            return cls(shape, dtype, {})
        boxes = {_box(shard.index, shape) for shard in like.addressable_shards}
        return cls(shape, dtype, {box: np.empty(_sides(box), dtype) for box in boxes})

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return self.parts[_box(index, self.shape)]

    def placed_like(self, like: Array) -> Array:
        return jax.make_array_from_callback(like.shape, like.sharding, self.__getitem__)

    def fill(self, box: _Box, values: NDArray[Any]) -> None:
        for own, part in self.parts.items():
            shared = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(own, box, strict=True)]
            if all(start < end for start, end in shared):
                part[_within(own, shared)] = values[_within(box, shared)]


def _box(index: Iterable[slice], shape: tuple[int, ...]) -> _Box:
    return tuple(span.indices(size)[:2] for span, size in zip(index, shape, strict=True))


def _sides(box: _Box) -> list[int]:
    return [end - start for start, end in box]


def _within(box: _Box, part: Iterable[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(a - start, b - start) for (start, _), (a, b) in zip(box, part, strict=True))


def shard_path(checkpoint: Path, process: int, processes: int, devices: int) -> Path:
    """The name has both counts, so that files from two setups never pass for one checkpoint."""
    return checkpoint.with_suffix(f".shard-{process}-of-{processes}-on-{devices}.safetensors")


def has_all_shards(paths: Iterable[Path]) -> bool:
    """Whether each process that began to write one step's files has finished."""
    setups = Counter(setup for path in paths for setup in re.findall(SHARD_SUFFIX, path.name))
    return all(count == int(processes) for (processes, _), count in setups.items())


def write_shards(path: Path, arrays: Mapping[str, Shards]) -> None:
    parts = {
        json.dumps([name, box]): x.parts[box] for name, x in arrays.items() for box in x.to_write
    }
    write_tensors(path, parts, {})


def read_shards(paths: Iterable[Path], arrays: Mapping[str, Shards]) -> None:
    """Fill `arrays`. Each process checks every file, so that all of them notice the same damage."""
    lacking = {name: math.prod(x.shape) for name, x in arrays.items()}
    for path in paths:
        parts, _ = read_tensors(path, maps=True)
        while parts:
            key, values = parts.popitem()
            name, box = json.loads(key)
            arrays[name].fill(box, values)
            lacking[name] -= values.size
            release_pages()
    if uneven := [name for name, size in lacking.items() if size]:
        raise InputError(f"The shards beside {path} do not add up to the whole of {uneven[0]}.")
