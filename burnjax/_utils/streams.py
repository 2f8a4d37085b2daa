"""Iterable datasets: streams of items that have no indices, and may never end."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# Grain gives a dataset that repeats forever the length `sys.maxsize`, less if it is batched.
_ENDLESS = 2**40
_TORCH_DATASET = ("torch.utils.data.dataset", "Dataset")


def length_of(source: Any) -> int | None:
    """PyTorch's loader has a `__len__` that raises if its dataset has none."""
    try:
        length = len(source)
    except TypeError:
        return None
    return length if length < _ENDLESS else None


def is_stream(dataset: Any) -> bool:
    if not isinstance(dataset, Iterable) or isinstance(dataset, Mapping | Set):
        return False
    # PyTorch's may have a length, and inherits a `__getitem__` that raises.
    owner = next((cls for cls in type(dataset).__mro__ if "__getitem__" in vars(cls)), None)
    is_indexed = owner is not None and (owner.__module__, owner.__name__) != _TORCH_DATASET
    return not is_indexed or length_of(dataset) is None


def numbered_items(
    stream: Iterable[T], epoch: int, seed: int, shuffle_buffer: int | None
) -> Iterator[tuple[int, T]]:
    """Yield each item with its place in the stream."""
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    items = enumerate(stream)
    if shuffle_buffer is None:
        yield from items
        return
    rng, buffer = np.random.default_rng([seed, epoch]), [*itertools.islice(items, shuffle_buffer)]
    draws = (at for _ in itertools.count() for at in rng.integers(len(buffer), size=1024).tolist())
    for item, at in zip(items, draws, strict=False):
        yield buffer[at]
        buffer[at] = item
    yield from (buffer[at] for at in rng.permutation(len(buffer)))


def in_groups(items: Iterator[T], size: int, drop_last: bool) -> Iterator[list[T]]:
    while len(group := [*itertools.islice(items, size)]) >= (size if drop_last else 1):
        yield group
