"""Feeding the devices: a thread makes batches ready while they work."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from burnjax._utils.prefetch import prefetch
from burnjax.core import Module, named_modules
from burnjax.core.dtypes import narrow
from burnjax.data import DataLoader
from burnjax.train.distributed import DeviceMesh
from burnjax.train.losses import Loss, classification, language_modelling, regression

_BATCHES_AHEAD = 4


def is_ready_model(model: Module) -> bool:
    """Whether it is from `burnjax.models`, with no part of a user's, and so keeps rows apart."""
    homes = [type(module).__module__ for module in named_modules(model).values()]
    is_ready = type(model).__module__.startswith("burnjax.models.")
    return is_ready and all(home.startswith("burnjax.") for home in homes)


def is_padding_safe(loss: Loss, model: Module) -> bool:
    function = loss.func if isinstance(loss, functools.partial) else loss
    return function in (classification, regression, language_modelling) and is_ready_model(model)


class Batch(NamedTuple):
    on_host: Any  # This process's share.
    rows: Any  # True for the real ones.
    real_rows: int
    size: int  # The rows that the step computes on.
    checksum: int = 0  # Of the epoch so far, if the prefetcher keeps one.
    arrays: Any = None  # On the devices.
    is_last: bool = False

    @property
    def for_step(self) -> tuple[Any, Any, int]:
        return self.arrays, self.rows, self.size


class Prefetcher:
    """A loader's batches on the devices.

    Only a `DataLoader` promises the same order after a resume. For any other, `checks_order`
    keeps a checksum by which `can_resume` finds out. With `pads`, a short batch grows to the size
    of its fellows.
    """

    def __init__(
        self, loader: Iterable[Any], mesh: DeviceMesh, *, pads: bool, checks_order: bool = False
    ) -> None:
        self.loader, self._mesh, self._pads = loader, mesh, pads
        self.checks_order = checks_order and not isinstance(loader, DataLoader)
        self.batches = len(loader) if isinstance(loader, Sized) else None
        self._peeked: Iterator[Any] | None = None
        self._resumed: Iterator[Batch] | None = None
        # One for all epochs. Each new thread would fill another of malloc's arenas.
        self._thread = ThreadPoolExecutor(1, "burnjax-prefetch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def settings(self) -> dict[str, Any]:
        """What decides the order of the rows."""
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return {}
        return {
            "loader.items": len(loader.dataset),
            "loader.lengths": loader.lengths is not None,
            "loader.batch_size": int(loader.batch_size),
            "loader.shuffle": int(loader.shuffle),
            "loader.seed": int(loader.seed),
            "loader.drop_last": int(loader.drop_last),
        }

    def peek(self, count: int) -> list[Any]:
        """Return the first batches of the first epoch, whole. That epoch still yields them."""
        if isinstance(self.loader, DataLoader):
            return list(self.loader.read(self.loader.order(0)[:count], 0))
        if not isinstance(self.loader, Iterator):
            self._peeked = None
        batches, first = self._started(0), []
        for batch in itertools.islice(batches, count):
            first.append(jax.tree.map(_copied, batch))  # A loader may fill its buffers again.
        self._peeked = itertools.chain(first, batches)
        return first

    def placed(self, batch: Any) -> Batch:
        """Make one batch from `peek` ready for a step."""
        return self._put(next(self._cut(iter([batch]))))

    def can_resume(self, index: int, skip: int, checksum: int) -> bool:
        """Whether epoch `index` starts with the batches that it did before."""
        if not (self.checks_order and skip):
            return True
        batches = self._padded(index, 0)
        last = next(itertools.islice(batches, skip - 1, None), None)
        if last is not None and last.checksum == checksum:
            self._resumed = batches  # Starting once more might give another order.
        return self._resumed is not None

    def epoch(self, index: int = 0, skip: int = 0) -> Generator[Batch]:
        # JAX's settings belong to a thread, so the worker must be told this one.
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        batches, self._resumed = self._resumed or self._padded(index, skip), None

        def prepare(_: object) -> Batch | None:
            with jax.enable_x64(x64):
                return None if (batch := next(batches, None)) is None else self._put(batch)

        ahead = prefetch(prepare, itertools.count(), self._thread, _BATCHES_AHEAD)
        with contextlib.closing(ahead):
            for batch, following in itertools.pairwise(ahead):
                if batch is None:
                    return
                yield batch._replace(is_last=following is None)

    def _put(self, batch: Batch) -> Batch:
        arrays, rows = self._mesh.put_rows((batch.on_host, batch.rows))
        return batch._replace(arrays=arrays, rows=rows)

    def _started(self, index: int) -> Iterator[Any]:
        peeked, self._peeked = self._peeked, None
        if peeked is not None and index == 0:
            return peeked
        for owner in (self.loader, getattr(self.loader, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(index)  # type: ignore[union-attr]
        return iter(self.loader)

    def _padded(self, index: int, skip: int) -> Iterator[Batch]:
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return self._cut(self._started(index))
        # A batcher may pad to the longest item, which all processes must then see.
        if self._mesh.processes == 1 or loader.batcher is not None:
            return self._cut(loader.epoch(index, skip))
        return self._read_share(loader, index, skip)

    def _layout(self, count: int, largest: int = 0) -> tuple[Any, int]:
        """Return this process's places in a batch of `count` rows, and the step's size."""
        if isinstance(self.loader, DataLoader):  # A resume does not see the epoch's first batches.
            largest = max(largest, min(self.loader.batch_size, len(self.loader.dataset)))
        sent = self._mesh.padded_size(max(count, largest) if self._pads else count)
        return np.arange(sent)[self._mesh.own_rows(sent)], sent if self._pads else count

    def _cut(self, batches: Iterator[Any]) -> Iterator[Batch]:
        """Keep this process's share. Padding is to the largest batch of rows of the same shape."""
        checksum, largest = 0, dict[Any, int]()
        for batch in batches:
            arrays, structure, count = _checked(batch)
            if self.checks_order:
                checksum = checksum_of_arrays(arrays, checksum)
            shapes = tuple(array.shape[1:] for array in arrays)
            largest[shapes] = max(count, largest.get(shapes, 0))
            places, size = self._layout(count, largest[shapes])
            if len(places) != count or self._mesh.processes > 1:
                # Copies of real rows are valid input. Zeros might give a NaN, which no mask undoes.
                arrays = [array[places % count] for array in arrays]
            yield Batch(structure.unflatten(arrays), places < count, count, size, checksum)

    def _read_share(self, loader: DataLoader, index: int, skip: int) -> Iterator[Batch]:
        order = loader.order(index)[skip:]
        own = (indices[self._layout(len(indices))[0] % len(indices)] for indices in order)
        for indices, share in zip(order, loader.read(own, index), strict=True):
            (arrays, structure, count), (places, size) = _checked(share), self._layout(len(indices))
            if count != len(places):
                raise ValueError(
                    f"The loader's transform made {count} rows of {len(places)}, but with several "
                    "processes it must keep their number. Choose the items in the dataset."
                )
            yield Batch(structure.unflatten(arrays), places < len(indices), len(indices), size)


def _copied(array: Any) -> Any:
    return array if isinstance(array, Array) else np.asarray(array).copy()


def checksum_of_arrays(arrays: Iterable[Any], start: int = 0) -> int:
    for array in arrays:
        start = zlib.crc32(np.asarray(array).tobytes(), start)
    return start


def checksum_of_batches(batches: Iterable[Any]) -> int:
    return checksum_of_arrays(array for batch in batches for array in _checked(batch)[0])


def _checked(batch: Any) -> tuple[list[Any], Any, int]:
    arrays, structure = jax.tree.flatten(batch)
    arrays = [each if isinstance(each, Array) else narrow(each, "A batch") for each in arrays]
    lengths = {array.shape[:1] for array in arrays}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"Got a batch of shapes {[array.shape for array in arrays]}, but expected arrays "
            "with the same number of rows, and at least one row."
        )
    return arrays, structure, len(arrays[0])
