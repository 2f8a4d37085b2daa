"""Feeding the devices: batches padded to one size, and made ready by a thread while they work."""

import contextlib
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from burnjax._utils.prefetch import prefetch
from burnjax.core.dtypes import narrow
from burnjax.data import DataLoader
from burnjax.train.distributed import DeviceMesh

_BATCHES_AHEAD = 4


class Batch(NamedTuple):
    arrays: Any
    rows: Any  # True for the real ones.
    on_host: Any  # This process's share, for looking into a fault.
    real_rows: int
    checksum: int  # Of the epoch so far, if the prefetcher keeps one.
    is_last: bool = False


class Prefetcher:
    """A loader's batches on the devices.

    Only a `DataLoader` promises the same order after a resume. For any other, `checks_order`
    keeps a checksum by which `can_resume` finds out.
    """

    def __init__(self, loader: Iterable[Any], mesh: DeviceMesh, checks_order: bool = False) -> None:
        self.loader, self._mesh = loader, mesh
        self.checks_order = checks_order and not isinstance(loader, DataLoader)
        self.batches = len(loader) if isinstance(loader, Sized) else None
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
                if (batch := next(batches, None)) is None:
                    return None
                arrays, rows = self._mesh.put_rows((batch.on_host, batch.rows))
                return batch._replace(arrays=arrays, rows=rows)

        ahead = prefetch(prepare, itertools.count(), self._thread, _BATCHES_AHEAD)
        with contextlib.closing(ahead):
            for batch, following in itertools.pairwise(ahead):
                if batch is None:
                    return
                yield batch._replace(is_last=following is None)

    def _padded(self, index: int, skip: int) -> Iterator[Batch]:
        loader, mesh = self.loader, self._mesh
        if not isinstance(loader, DataLoader):
            for owner in (loader, getattr(loader, "sampler", None)):
                if hasattr(owner, "set_epoch"):
                    owner.set_epoch(index)  # type: ignore[union-attr]
            return self._cut(iter(loader), 0)
        size = mesh.padded_size(min(loader.batch_size, len(loader.dataset)))
        # A batcher may pad to the longest item, which all processes must then see.
        if mesh.processes == 1 or loader.batcher is not None:
            return self._cut(loader.epoch(index, skip), size)
        return self._read_share(loader, index, skip, size)

    def _cut(self, batches: Iterator[Any], size: int) -> Iterator[Batch]:
        """Pad to the largest batch so far, and keep this process's share."""
        checksum = 0
        for batch in batches:
            arrays, structure, count = _checked(batch)
            if self.checks_order:
                for array in arrays:
                    checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
            size = max(size, self._mesh.padded_size(count))
            places = np.arange(size)[self._mesh.own_rows(size)]
            if count < size or len(places) < size:
                # Copies of real rows are valid input. Zeros might give a NaN, which no mask undoes.
                arrays = [array[places % count] for array in arrays]
            yield Batch(None, places < count, structure.unflatten(arrays), count, checksum)

    def _read_share(self, loader: DataLoader, index: int, skip: int, size: int) -> Iterator[Batch]:
        order, places = loader.order(index)[skip:], np.arange(size)[self._mesh.own_rows(size)]
        shares = loader.read((indices[places % len(indices)] for indices in order), index)
        for indices, share in zip(order, shares, strict=True):
            arrays, structure, count = _checked(share)
            if count != len(places):
                raise ValueError(
                    f"The loader's transform made {count} rows of {len(places)}, but with several "
                    "processes it must keep their number. Choose the items in the dataset."
                )
            yield Batch(None, places < len(indices), structure.unflatten(arrays), len(indices), 0)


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
