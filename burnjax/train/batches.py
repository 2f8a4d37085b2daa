"""Feeding the device: batches padded to one size, and made ready by a thread while it works."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax.core.devices import Device
from burnjax.core.dtypes import narrow
from burnjax.data import DataLoader

T = TypeVar("T")

_BATCHES_AHEAD = 4


class Feed:
    """A loader's batches on a device, each with the mask of its real rows."""

    def __init__(self, loader: Iterable[Any], device: Device | None) -> None:
        self._loader, self._device = loader, device
        self._size = 0  # The largest batch so far, to which the others are padded.
        if isinstance(loader, DataLoader):
            self._size = min(loader.batch_size, len(loader.dataset))

    def epoch(self, index: int = 0, skip: int = 0) -> Generator[tuple[Any, Array]]:
        # JAX's settings belong to a thread, so the worker must be told this one.
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def prepare(batch: Any) -> Any:
            with jax.enable_x64(x64):
                return jax.device_put(self._pad(batch), self._device)

        return prefetch(map(prepare, self._batches(index, skip)))

    def _batches(self, index: int, skip: int) -> Iterator[Any]:
        if isinstance(self._loader, DataLoader):
            yield from self._loader.epoch(index, skip)
            return
        batches = iter(self._loader)
        for skipped in itertools.islice(batches, skip):
            self._pad(skipped)  # Its size decides how later batches are padded.
        yield from batches

    def _pad(self, batch: Any) -> tuple[Any, NDArray[np.bool_]]:
        arrays, structure = jax.tree.flatten(batch)
        arrays = [each if isinstance(each, Array) else narrow(each, "A batch") for each in arrays]
        lengths = {array.shape[:1] for array in arrays}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                f"Got a batch of shapes {[array.shape for array in arrays]}, but expected arrays "
                "with the same number of rows, and at least one row."
            )
        rows = len(arrays[0])
        self._size = max(self._size, rows)
        if rows < self._size:
            # Copies of real rows are valid input. Zeros might give a NaN, which no mask undoes.
            arrays = [array[np.arange(self._size) % rows] for array in arrays]
        return jax.tree.unflatten(structure, arrays), np.arange(self._size) < rows


def prefetch(items: Iterator[T]) -> Generator[T]:
    """Yield `items`, none of which is None, while a thread gets the next few.

    An exception in the thread is raised here, in its turn.
    """
    worker = ThreadPoolExecutor(1, "burnjax-prefetch")
    try:
        pending = deque(worker.submit(next, items, None) for _ in range(_BATCHES_AHEAD))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, items, None))
            yield item
    finally:
        worker.shutdown(cancel_futures=True)
