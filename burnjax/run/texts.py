"""Texts with targets, as rows of tokens: where a text is truncated, and how far it is padded."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import data
from burnjax._utils.logging import logger
from burnjax.run.examples import Example
from burnjax.run.preprocessing import Preprocessing

# Of a model whose limit is the run's to choose. Attention's cost grows as the square of it.
_MIN_LIMIT, _MAX_LIMIT = 256, 1024
_MIN_WIDTH, _WIDTH_MULTIPLE = 16, 8
_WIDTH_OF_A_FULL_BATCH = 256


def texts_of(dataset: data.TableDataset) -> Any:
    return dataset.batch(np.arange(len(dataset)))[0]


def reads_texts(preprocessing: Preprocessing) -> bool:
    return preprocessing.table is not None and preprocessing.tokenizer is not None


def token_counts(texts: Iterable[str], preprocessing: Preprocessing) -> NDArray[np.intp]:
    """Return the length of each whole text, with its special tokens."""
    return np.array([len(preprocessing.text_tokenizer._row(text)) for text in texts], np.intp)


def limit_for(longest: int, ignores_padding: bool) -> int:
    """Choose a new model's `max_length`. Room to spare costs time if each row is padded to it."""
    room = _doubled(_MIN_LIMIT, longest) if ignores_padding else _rounded_up(longest)
    return min(room, _MAX_LIMIT)


def warn_of_truncation(counts: NDArray[np.intp], preprocessing: Preprocessing) -> NDArray[np.bool]:
    """Return which texts exceed the model's limit, given their `token_counts`."""
    limit = preprocessing.input_shape[0]
    if (is_cut := counts > limit).any():
        logger.warning(
            f"{is_cut.sum():,} of {len(counts):,} texts are cut to the model's limit of {limit:,} "
            f"tokens, so it does not read their ends. The longest has {counts.max():,}."
        )
    return is_cut


def truncated(dataset: Any, preprocessing: Preprocessing) -> NDArray[np.bool]:
    """Warn of the items that are cut, and return which they are. Only a text ever is."""
    if isinstance(dataset, list) and all(isinstance(x, Example) for x in dataset):
        return np.array([x.is_truncated for x in dataset], bool)  # Reading them has warned.
    if not reads_texts(preprocessing):
        return np.zeros(len(dataset), bool)
    return warn_of_truncation(token_counts(texts_of(dataset), preprocessing), preprocessing)


def bucketed(loader: data.DataLoader, preprocessing: Preprocessing) -> data.DataLoader:
    """Batch texts of like length, so that a few long ones do not widen every batch.

    Each width compiles the step anew, so the widths double from that of the median text.
    """
    limit = preprocessing.input_shape[0]
    counts = np.minimum(token_counts(texts_of(loader.dataset), preprocessing), limit)
    first = max(_rounded_up(int(np.median(counts))), _MIN_WIDTH)
    last = min(max(_rounded_up(int(counts.max())), _MIN_WIDTH), limit)

    def width(count: int) -> int:
        return min(_doubled(first, count), last)

    def batcher(items: Sequence[Any]) -> tuple[Any, Any]:
        texts, targets = zip(*items, strict=True)
        rows = _rows(texts, preprocessing)
        return _padded(rows, width(max(map(len, rows))), preprocessing), np.stack(targets)

    # By width and not by length, so that the texts of one width stay shuffled.
    widths = [*map(width, counts.tolist())] if first < last else None
    return dataclasses.replace(loader, batcher=batcher, lengths=widths)


def by_width(
    texts: Sequence[str], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.int32], int]]:
    """Yield batches to predict: the texts' places, their tokens, and the rows of a full batch.

    A text's width depends on no other text. Wide batches have fewer rows, to bound the memory.
    """
    rows, limit = _rows(texts, preprocessing), preprocessing.input_shape[0]
    widths = np.array([min(_doubled(_MIN_WIDTH, len(row)), limit) for row in rows])
    for width in np.unique(widths).tolist():
        size = min(max(batch_size * _WIDTH_OF_A_FULL_BATCH // width, 1), batch_size)
        places = np.flatnonzero(widths == width)
        for some in np.split(places, range(size, len(places), size)):
            yield some, _padded([rows[at] for at in some], width, preprocessing), size


def padded_to_longest(texts: Sequence[str], preprocessing: Preprocessing) -> NDArray[np.int32]:
    rows = _rows(texts, preprocessing)
    return _padded(rows, max([1, *map(len, rows)]), preprocessing)


def _rows(texts: Iterable[str], preprocessing: Preprocessing) -> list[NDArray[np.int32]]:
    return [preprocessing.text_tokenizer._row(x, preprocessing.input_shape[0]) for x in texts]


def _padded(rows: Sequence[Any], width: int, preprocessing: Preprocessing) -> NDArray[np.int32]:
    batch = np.full((len(rows), width), preprocessing.pad_token, np.int32)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
    return batch


def _doubled(width: int, count: int) -> int:
    """Double `width` until it holds `count` tokens."""
    return width << (max(count - 1, 0) // width).bit_length()


def _rounded_up(count: int) -> int:
    return max(count + -count % _WIDTH_MULTIPLE, _WIDTH_MULTIPLE)
