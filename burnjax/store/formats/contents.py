"""What every reader returns, and how it gets there from bytes and trees."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from burnjax.core.records import Record
from burnjax.store.formats.guards import MAX_DEPTH, checked_shape

Layout = Literal["burn", "pytorch", "flax"]

_MAX_REPEATED_ITEMS = 10**6  # A pickle can hold one list many times.
_MAX_NAMES, _MAX_CHARACTERS_OF_NAMES = 10**6, 2**25


class Contents(NamedTuple):
    tensors: Record
    layout: str | None  # None if the file does not say.
    is_layout_certain: bool = True  # Or only the default of the program that wrote the file.
    frozen_checksum: str | None = None  # Of the arrays that a file of trainable ones leaves out.
    constants: Record = {}  # noqa: RUF012


def from_bytes(name: str, data: Any, shape: Any, dtype: DTypeLike) -> NDArray[Any]:
    shape, dtype = checked_shape(name, shape), np.dtype(dtype)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name!r} has {len(data):,} bytes for {dtype} of shape {shape!s:.60}")
    return np.frombuffer(data, dtype).reshape(shape)


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Yield what `is_leaf` picks from nested dicts and lists, under its dotted path, in order."""
    names: set[str] = set()
    visited: dict[int, Any] = {}  # Holds the values too, so that their ids stay taken.
    repeated = characters = 0

    def walk(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal repeated, characters
        if is_leaf(value):
            keys = list(map(str, path))
            characters += sum(map(len, keys)) + len(keys)
            if len(names) == _MAX_NAMES or characters > _MAX_CHARACTERS_OF_NAMES:
                raise ValueError("the names of its tensors are too many or too long")
            if (name := ".".join(keys)) in names:
                raise ValueError(f"it holds {name!r} twice")
            names.add(name)
            yield name, value
        elif isinstance(value, Mapping | list | tuple):
            if len(path) == MAX_DEPTH:
                raise ValueError(f"it is nested over {MAX_DEPTH} deep, or holds itself")
            repeated += len(value) * (id(value) in visited)
            if repeated > _MAX_REPEATED_ITEMS:
                raise ValueError(f"it repeats over {_MAX_REPEATED_ITEMS:,} values")
            visited[id(value)] = value
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(item, (*path, key))

    return walk(tree, ())
