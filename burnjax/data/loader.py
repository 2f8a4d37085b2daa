"""Batching a dataset in a reproducible order."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from burnjax._utils.logging import logger
from burnjax._utils.padding import keeping_padding
from burnjax._utils.prefetch import prefetch
from burnjax._utils.streams import in_groups, is_stream, length_of, numbered_items
from burnjax.data.collate import batch_reader, stack
from burnjax.data.datasets import Indices, check_dataset, check_ints
from burnjax.data.sampler import Batches, LazyPermutation, epoch_order
from burnjax.data.text.token_files import TokenFiles

_AHEAD_PER_WORKER = 2  # In batches.
_SHUFFLE_BUFFER = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DataLoader:
    """Yields batches of NumPy arrays, in an order that depends only on `seed` and the epoch.

    Items are arrays, or tuples or dicts of arrays, and a batch stacks them: `[...]` becomes
    `[batch, ...]`. If the dataset has a method `batch(indices)`, with that parameter name, whole
    batches are read through it, unless `augment` or `batcher` is given.

    Args:
        dataset: Anything with a length and integer indexing, or an iterable of items (a stream).
        batch_size: The number of items in a batch.
        shuffle: Whether each epoch has a new random order.
        seed: Seeds the shuffling and `augment`.
        transform: `transform(batch)` is applied last, to each batch.
        batcher: `batcher(items)` replaces the stacking, like PyTorch's `collate_fn`.
        lengths: `[len(dataset)]` sequence lengths. A batch then holds items of similar length
            (bucketing), and so needs less padding.
        augment: `augment(item, rng)` is applied to each item. The NumPy generator is seeded by
            `seed`, the epoch and the item's index.
        workers: The number of threads that prefetch batches. With 0, the caller's thread reads.
        drop_last: Whether to leave out a last batch that is short.
        shuffle_buffer: A stream is shuffled by drawing from a buffer of so many items. Giving it
            implies `shuffle`, which alone gets 1,000.

    Example:
        >>> dataset = data.ArrayDataset(np.ones((10, 3)), np.arange(10))
        >>> loader = data.DataLoader(dataset, batch_size=4, shuffle=True)
        >>> [inputs.shape for inputs, targets in loader]
        [(4, 3), (4, 3), (2, 3)]
    """

    dataset: Any
    batch_size: int
    _: dataclasses.KW_ONLY
    shuffle: bool = False
    seed: int = 0
    transform: Callable[[Any], Any] | None = None
    batcher: Callable[[list[Any]], Any] | None = None
    lengths: ArrayLike | None = None
    augment: Callable[[Any, np.random.Generator], Any] | None = None
    workers: int = 0
    drop_last: bool = False
    shuffle_buffer: int | None = None
    _epochs_started: int = dataclasses.field(default=0, init=False)
    _has_warned: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        check_ints(self, 1, batch_size=self.batch_size)
        check_ints(self, 0, seed=self.seed, workers=self.workers)
        if self._is_stream:
            self._check_stream_options()
            return
        check_dataset(self, self.dataset)
        if self.shuffle_buffer is not None:
            raise ValueError(
                f"DataLoader got shuffle_buffer={self.shuffle_buffer!r}, which is for a stream, "
                "but this dataset has indices. Pass shuffle=True to shuffle all of it."
            )
        if self.lengths is not None and np.shape(self.lengths) != (len(self.dataset),):
            raise ValueError(
                f"DataLoader got lengths of shape {np.shape(self.lengths)}, but expected one "
                f"number for each of the {len(self.dataset):,} items."
            )

    def _check_stream_options(self) -> None:
        if self.lengths is not None:
            raise ValueError("DataLoader got lengths, but cannot sort a stream by them.")
        if self.shuffle_buffer is not None:
            check_ints(self, 1, shuffle_buffer=self.shuffle_buffer)
            object.__setattr__(self, "shuffle", True)
        elif self.shuffle:
            object.__setattr__(self, "shuffle_buffer", _SHUFFLE_BUFFER)

    @functools.cached_property
    def _is_stream(self) -> bool:
        return is_stream(self.dataset)

    def __len__(self) -> int:
        """Return the number of batches in an epoch. A stream without a length has none."""
        if length_of(self.dataset) is None:
            raise TypeError("This DataLoader reads a stream, and so has no length.")
        full, rest = divmod(len(self.dataset), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Generator[Any]:
        """Start the next epoch, and yield its batches."""
        object.__setattr__(self, "_epochs_started", self._epochs_started + 1)
        return self.epoch(self._epochs_started - 1)

    def epoch(self, index: int, skip: int = 0) -> Generator[Any]:
        """Yield the batches of one epoch, counted from 0, without its first `skip` batches."""
        if not self._is_stream:
            return self.read(self.order(index)[skip:], index)
        items = numbered_items(self.dataset, index, self.seed, self.shuffle_buffer)
        groups = itertools.islice(in_groups(items, self.batch_size, self.drop_last), skip, None)
        return self._map(lambda items: self._collate(items, list(items), index), map(dict, groups))

    def order(self, epoch: int) -> Sequence[Indices]:
        """Return each batch's `[batch]` indices, without reading any item."""
        if self._is_stream:
            raise TypeError("This DataLoader reads a stream, whose items have no indices.")
        rng = np.random.default_rng([self.seed, epoch]) if self.shuffle else None
        order: Any
        if rng is not None and self.lengths is None and isinstance(self.dataset, TokenFiles):
            order = LazyPermutation(len(self.dataset), rng)
        else:
            order = epoch_order(len(self.dataset), self.batch_size, rng, self.lengths)
        return Batches(order, self.batch_size, range(len(self)))

    def read(self, batches: Iterable[Indices], epoch: int) -> Generator[Any]:
        """Yield a batch for each array of indices. Closing the generator ends its threads."""
        return self._map(lambda indices: self._gather(np.asarray(indices), epoch), batches)

    def _map(self, gather: Callable[[Any], Any], batches: Iterable[Any]) -> Generator[Any]:
        def make(each: Any) -> Any:
            batch = gather(each)
            return batch if self.transform is None else self._transformed(self.transform, batch)

        if self.workers:
            with ThreadPoolExecutor(self.workers, "burnjax-loader") as threads:
                yield from prefetch(make, batches, threads, self.workers * _AHEAD_PER_WORKER)
        else:
            yield from map(make, batches)

    def _transformed(self, transform: Callable[[Any], Any], batch: Any) -> Any:
        if self.batcher is None:
            return transform(batch)
        batch, has_lost_lengths = keeping_padding(transform, batch)
        if has_lost_lengths and not self._has_warned:
            object.__setattr__(self, "_has_warned", True)
            logger.warning(
                "The DataLoader's transform dropped the lengths of a PaddingBatcher's sequences, "
                "so losses and metrics will count their padding. Change the items before they are "
                "padded instead, with data.MapperDataset or augment."
            )
        return batch

    def _collate(self, source: Any, indices: list[int], epoch: int) -> Any:
        items = [self._item(source, index, epoch) for index in indices]
        return stack(items, indices) if self.batcher is None else self.batcher(items)

    def _gather(self, indices: Indices, epoch: int) -> Any:
        if self._read_whole is None:
            return self._collate(self.dataset, indices.tolist(), epoch)
        try:
            return self._read_whole(indices)
        except Exception as error:
            failure = error
        for index in indices.tolist():
            self._item(self.dataset, index, epoch)  # If one item is at fault, this names it.
        raise failure

    @functools.cached_property
    def _read_whole(self) -> Callable[[Indices], Any] | None:
        needs_items = self.augment is not None or self.batcher is not None
        return None if needs_items else batch_reader(self.dataset)

    def _item(self, source: Any, index: int, epoch: int) -> Any:
        try:
            item = source[index]
            if self.augment is None:
                return item
            # As a third seed, the index 0 would give the stream that shuffled this epoch.
            seed = np.random.SeedSequence([self.seed, epoch], spawn_key=[index])
            return self.augment(item, np.random.default_rng(seed))
        except Exception as error:
            _name_item(error, index)
            raise


def _name_item(error: Exception, index: int) -> None:
    """Put the index in the message, or in a note where the error's type words its own message."""
    place = f"Item {index} of the dataset"
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{place}: {error.strerror}"
    elif error.args in ((), (str(error),)):
        error.args = (": ".join([place, *error.args]),)
    if place not in str(error):
        error.add_note(f"{place} raised this.")
