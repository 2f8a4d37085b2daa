"""Feeding the devices: a thread makes batches ready while they work."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from burnjax._utils.logging import logger
from burnjax._utils.prefetch import prefetch
from burnjax._utils.streams import is_stream, length_of
from burnjax.core import Module, named_modules
from burnjax.data import DataLoader
from burnjax.train.batches.checksums import checksum_in_memory, checksum_of_arrays
from burnjax.train.batches.fields import Fields, fields_of
from burnjax.train.batches.iterator_state import restore_state, saved_state
from burnjax.train.distributed import DeviceMesh
from burnjax.train.losses import ready_loss_name
from burnjax.train.output import Loss

_BATCHES_AHEAD = 4
_MANY_SHAPES, _LONG_REPLAY = 32, 1000

_Read = tuple[Any, str | None]  # A loader's batch, and its iterator's state after it.


def is_ready_model(model: Module) -> bool:
    """Whether it is from `burnjax.models`, with no part of a user's, and so keeps rows apart."""
    homes = [type(module).__module__ for module in named_modules(model).values()]
    is_ready = type(model).__module__.startswith("burnjax.models.")
    return is_ready and all(home.startswith("burnjax.") for home in homes)


def is_padding_safe(loss: Loss, model: Module) -> bool:
    return ready_loss_name(loss) is not None and is_ready_model(model)


def is_one_pass(loader: Iterable[Any] | None) -> bool:
    return isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, Iterator)


class Batch(NamedTuple):
    on_host: Any  # This process's share.
    rows: Any  # True for the real ones, if batches are padded.
    real_rows: int  # Or 0, if its arrays share none.
    size: int | None  # The rows that the step computes on.
    checksum: int = 0  # Of the epoch so far, if the prefetcher keeps one.
    loader_state: dict[str, Any] | None = None  # From which the next batch follows.
    arrays: Any = None  # On the devices.
    is_last: bool = False

    @property
    def for_step(self) -> tuple[Any, Any, int | None]:
        return self.arrays, self.rows, self.size


class Prefetcher:
    """A loader's batches on the devices.

    Only a `DataLoader` of an indexed dataset promises the same order after a resume. For any other,
    `checks_order` keeps its iterator's state, or else a checksum by which `can_resume` finds out.
    With `pads`, a short batch grows to the size of its fellows. With `is_raw`, batches are for a
    rollout, and stay on the host as the loader gave them.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        mesh: DeviceMesh,
        *,
        pads: bool,
        checks_order: bool = False,
        is_raw: bool = False,
    ) -> None:
        self.loader, self._mesh, self._pads = loader, mesh, pads
        self.is_raw = is_raw
        self._indexed: DataLoader | None = None
        if isinstance(loader, DataLoader) and not is_stream(loader.dataset):
            self._indexed = loader
        self.checks_order = checks_order and self._indexed is None
        self.batches, self.is_one_pass = length_of(loader), is_one_pass(loader)
        self.has_iterator_state = False
        self._peeked: Iterator[_Read] | None = None
        self._resumed: Iterator[Batch] | None = None
        self._shapes: set[str] = set()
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
            "loader.items": length_of(loader.dataset),
            "loader.lengths": loader.lengths is not None,
            "loader.batch_size": int(loader.batch_size),
            "loader.shuffle": int(loader.shuffle),
            "loader.seed": int(loader.seed),
            "loader.drop_last": int(loader.drop_last),
        } | ({"loader.shuffle_buffer": int(loader.shuffle_buffer)} if loader.shuffle_buffer else {})

    def peek(self, count: int) -> list[Any]:
        """Return the first batches of the first epoch, whole. That epoch still yields them."""
        if (loader := self._indexed) is not None:
            return list(loader.read(loader.order(0)[:count], 0))
        if not self.is_one_pass:
            self._peeked = None
        read = self._started(0)
        first = [
            (x if self.is_raw else _copied(x), state) for x, state in itertools.islice(read, count)
        ]
        self._peeked = itertools.chain(first, read)
        return [batch for batch, _ in first]

    def placed(self, batch: Any) -> Batch:
        """Make one batch from `peek`, or from a rollout, ready for a step."""
        return self._put(next(self._shares(iter([(batch, None)]))))

    def checksum(self, batch: Any, start: int = 0) -> int:
        if self.is_raw:
            return checksum_of_arrays([np.uint32(checksum_in_memory(batch) or 0)], start)
        return checksum_of_arrays(fields_of(batch).values, start)

    def can_resume(self, index: int, skip: int, checksum: int, state: Any = None) -> bool:
        """Whether epoch `index` goes on as it did after its first `skip` batches."""
        if not (self.checks_order and skip):
            return True
        if state is not None and restore_state(
            iterator := self._iterator(index), state["iterator"]
        ):
            self._peeked = None
            self._resumed = self._cut(self._with_states(iterator), checksum, state["largest"])
            return True
        if skip >= _LONG_REPLAY:
            logger.info(f"Reading the loader's first {skip:,} batches again, to go on after them.")
        batches = self._padded(index, 0)
        last = next(itertools.islice(batches, skip - 1, None), None)
        if last is not None and last.checksum == checksum:
            self._resumed = batches  # Starting once more might give another order.
        return self._resumed is not None

    def epoch(self, index: int = 0, skip: int = 0) -> Generator[Batch]:
        # JAX's settings belong to a thread, so the worker must be told this one.
        x64 = jax.config.jax_enable_x64
        batches, self._resumed = self._resumed or self._padded(index, skip), None

        def prepare(_: object) -> Batch | None:
            with jax.enable_x64(x64):
                batch = next(batches, None)
                return batch if batch is None or self.is_raw else self._put(batch)

        ahead = prefetch(prepare, itertools.count(), self._thread, _BATCHES_AHEAD)
        with contextlib.closing(ahead):
            for batch, following in itertools.pairwise(ahead):
                if batch is None:
                    return
                yield batch._replace(is_last=following is None)

    def _put(self, batch: Batch) -> Batch:
        if batch.size is None:
            return batch._replace(arrays=self._mesh.put_whole(batch.on_host))
        arrays, rows = self._mesh.put_rows((batch.on_host, batch.rows))
        return batch._replace(arrays=arrays, rows=rows)

    def _started(self, index: int) -> Iterator[_Read]:
        peeked, self._peeked = self._peeked, None
        if peeked is not None and index == 0:
            return peeked
        return self._with_states(self._iterator(index))

    def _iterator(self, index: int) -> Iterator[Any]:
        if isinstance(self.loader, DataLoader):
            return self.loader.epoch(index)
        for owner in (self.loader, getattr(self.loader, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(index)  # type: ignore[union-attr]
        return iter(self.loader)

    def _with_states(self, iterator: Iterator[Any]) -> Iterator[_Read]:
        for batch in iterator:
            state = saved_state(iterator) if self.checks_order else None
            self.has_iterator_state = state is not None
            yield batch, state

    def _padded(self, index: int, skip: int) -> Iterator[Batch]:
        if (loader := self._indexed) is None:
            return self._cut(self._started(index))
        # A batcher may pad to the longest item, which all processes must then see.
        if self._mesh.processes == 1 or loader.batcher is not None or self.is_raw:
            return self._cut((batch, None) for batch in loader.epoch(index, skip))
        return self._read_share(loader, index, skip)

    def _layout(self, count: int, largest: int = 0) -> tuple[Any, int]:
        """Return this process's places in a batch of `count` rows, and the step's size."""
        if (loader := self._indexed) is not None:  # A resume does not see the first batches.
            largest = max(largest, min(loader.batch_size, len(loader.dataset)))
        sent = self._mesh.padded_size(max(count, largest) if self._pads else count)
        return self._mesh.own_rows(sent), sent if self._pads else count

    def _cut(
        self, read: Iterator[_Read], checksum: int = 0, largest: dict[str, int] | None = None
    ) -> Iterator[Batch]:
        if not self.is_raw:
            yield from self._shares(read, checksum, largest)
            return
        for batch, iterator_state in read:
            checksum = self.checksum(batch, checksum) if self.checks_order else 0
            state = {"iterator": iterator_state, "largest": {}} if iterator_state else None
            yield Batch(
                batch, None, len(batch) if isinstance(batch, list) else 0, None, checksum, state
            )

    def _shares(
        self, read: Iterator[_Read], checksum: int = 0, largest: dict[str, int] | None = None
    ) -> Iterator[Batch]:
        """Keep this process's share. Padding is to the largest batch of rows of the same shape."""
        largest = dict(largest or {})
        for batch, iterator_state in read:
            fields = fields_of(batch)
            arrays, count, rows, size = fields.arrays, fields.rows, None, None
            if self.checks_order:
                checksum = checksum_of_arrays(fields.values, checksum)
            if count is None:
                self._check_without_rows(fields)
            else:
                shapes = str([array.shape[1:] for array in fields.values]) if self._pads else ""
                largest[shapes] = max(count, largest.get(shapes, 0))
                places, size = self._layout(count, largest[shapes])
                rows = places < count if self._pads else None
                if len(places) != count or self._mesh.processes > 1:
                    # Real rows are valid input. Zeros might give a NaN, which no mask undoes.
                    arrays = [array[places % count] for array in arrays]
            state = {"iterator": iterator_state, "largest": {**largest}} if iterator_state else None
            yield Batch(fields.structure.unflatten(arrays), rows, count or 0, size, checksum, state)

    def _check_without_rows(self, fields: Fields) -> None:
        if self._pads:
            raise ValueError(
                f"Got {fields.shapes()}, but expected the same number of rows in each, to pad "
                "them. If they are meant to differ, pass pad_batches=False."
            )
        if len(self._shapes) < _MANY_SHAPES:
            self._shapes.add(fields.shapes())
            if len(self._shapes) == _MANY_SHAPES:
                logger.warning(
                    f"The batches have had {_MANY_SHAPES} shapes, and each compiles the step anew. "
                    f"Pad them to a few sizes. The latest has {fields.shapes()}."
                )

    def _read_share(self, loader: DataLoader, index: int, skip: int) -> Iterator[Batch]:
        order = loader.order(index)[skip:]
        own = (indices[self._layout(len(indices))[0] % len(indices)] for indices in order)
        for indices, share in zip(order, loader.read(own, index), strict=True):
            fields, (places, size) = fields_of(share), self._layout(len(indices))
            if fields.rows != len(places):
                raise ValueError(
                    f"The loader's transform made {fields.shapes()} of {len(places)} rows, but "
                    "with several processes it must keep their number. Choose the items in the "
                    "dataset, or use a batcher."
                )
            rows = places < len(indices) if self._pads else None
            yield Batch(fields.batch, rows, len(indices), size)


def _copied(batch: Any) -> Any:
    """A loader may fill its buffers again."""
    fields = fields_of(batch)
    return fields.structure.unflatten(
        x if isinstance(x, Array) else x.copy() for x in fields.arrays
    )
