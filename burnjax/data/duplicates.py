"""Finding duplicate rows, and splitting so that none is both trained on and scored.

Each `*_groups` function gives duplicates the same number, or returns None if there are none.
"""

import collections
import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax.data.datasets import stratified_split

Groups = NDArray[np.intp]

_FEW = 20  # So many distinct rows or values are categories.
_MAX_COLUMNS_BY_CHANCE = 256  # Wider rows are images, signals or embeddings.
_MIN_STEPS_OF_ONE = 10


def grouped_split(
    labels: ArrayLike, groups: Groups | None, fraction: float, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Like `stratified_split`, but the rows of a group stay together."""
    if groups is not None and fraction:
        _, first, group, sizes = np.unique(groups, True, True, True)
        # One group that is larger than the held-out part would be most of its score.
        fits = np.flatnonzero(sizes <= max(fraction * len(groups), np.median(sizes)))
        share = min(max(fraction * len(groups) / sizes[fits].sum(), 1 / len(fits)), 0.99)
        chosen = stratified_split(np.asarray(labels)[first[fits]], share, seed)[1]
        if len(chosen):  # Otherwise each class is one row, repeated.
            is_held = np.isin(group, fits[chosen])
            return np.flatnonzero(~is_held), np.flatnonzero(is_held)
    return stratified_split(labels, fraction, seed)


def duplicates_note(groups: Groups | None, what: str = "repeat another") -> list[str]:
    if groups is None:
        return []
    count = len(groups) - np.count_nonzero(np.bincount(groups))
    return [f"Of {len(groups):,} rows, {count:,} {what}. Duplicates stay in one split."]


def file_groups(paths: Sequence[Path]) -> Groups | None:
    sizes = [path.stat().st_size for path in paths]
    counts = collections.Counter(sizes)
    return equal_groups(
        hashlib.sha256(path.read_bytes()).digest() if counts[size] > 1 else size
        for path, size in zip(paths, sizes, strict=True)
    )


def text_groups(texts: Iterable[str]) -> Groups | None:
    plain = (" ".join(text.casefold().split()).encode(errors="surrogatepass") for text in texts)
    groups = equal_groups(hashlib.sha256(text).digest() for text in plain)  # Keeps no texts.
    return None if groups is None or groups.max() < _FEW else groups


def array_groups(arrays: Sequence[NDArray[Any]]) -> Groups | None:
    """Compare the rows of `[rows, ...]` arrays."""
    flat = [x.reshape(len(x), math.prod(x.shape[1:])) for x in arrays]
    if any(x.dtype.kind in "OUS" for x in flat):
        return text_groups(repr([x.tolist() for x in row]) for row in zip(*flat, strict=True))
    if sum(x.shape[1] for x in flat) <= _MAX_COLUMNS_BY_CHANCE:
        return column_groups([column for x in flat for column in x.T])
    rows = zip(*flat, strict=True)
    return equal_groups(hashlib.sha256(b"".join(x.tobytes() for x in row)).digest() for row in rows)


def column_groups(columns: Sequence[NDArray[Any]]) -> Groups | None:
    """Compare rows of numbers or category indices. Those alike by chance are no duplicates."""
    if not (columns := [x for x in columns if not is_counter(x)]):
        return None
    hashes = _row_hashes(columns)
    if np.diff(np.sort(hashes)).all():
        return None
    _, first, group, sizes = np.unique(hashes, True, True, True)
    if len(sizes) <= _FEW:
        return None
    chances = _chances((x[first] for x in columns), sizes)
    if np.median(chances) * len(sizes) > 0.25:  # Most of the possible rows occur.
        return None
    by_chance = chances * (len(group) - sizes)  # The rows expected to equal each distinct one.
    for limit in (1, 1e-2, 1e-4):
        is_rare = by_chance < limit
        pairs, expected = (sizes[is_rare] @ x[is_rare] / 2 for x in (sizes - 1, by_chance))
        if pairs > 3 * expected + 4 * math.sqrt(expected):
            return np.where(is_rare[group], first[group], np.arange(len(group)))
    return None


def is_counter(values: NDArray[Any]) -> bool:
    """Whether these are integers of which many are consecutive, and hardly any repeat.

    Measurements that lay so close together would have a tie for every two steps of one.
    """
    start = values[:1000].astype(np.float64)
    if (np.floor(start) < start).any() or len(values) <= _FEW:
        return False
    steps = np.diff(np.sort(values[~np.isnan(values)].astype(np.float64)))
    ones, ties = np.count_nonzero(steps == 1), np.count_nonzero(steps == 0)
    return bool(ones >= _MIN_STEPS_OF_ONE + 20 * ties and not (steps % 1).any())


def equal_groups(keys: Iterable[Hashable]) -> Groups | None:
    numbers: dict[Hashable, int] = {}
    groups = np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.intp)
    return groups if len(numbers) < len(groups) else None


def _row_hashes(columns: Sequence[NDArray[Any]]) -> NDArray[np.uint64]:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        values = column.astype(np.float64) + 0.0  # Zero and NaN each have several bit patterns.
        values[np.isnan(values)] = np.nan
        hashes ^= values.view(np.uint64)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's multipliers.
            hashes ^= hashes >> np.uint64(31)
            hashes *= np.uint64(factor)
    return hashes


def _chances(columns: Iterable[NDArray[Any]], sizes: NDArray[np.intp]) -> NDArray[np.float64]:
    """Estimate how likely a new row is to equal each distinct row, which occurs `sizes` times.

    Neighbouring columns of few values count as one block, since they may be the one-hot form of
    a category. Blocks count as independent.
    """

    def shares(codes: Groups) -> NDArray[np.float64]:
        return np.asarray(np.bincount(codes, sizes)[codes] / sizes.sum())

    def joined(left: Groups, right: Groups) -> Groups:
        return np.unique(left * (right.max() + 1) + right, return_inverse=True)[1]

    chances = np.ones(len(sizes))
    block = so_far = np.zeros(len(sizes), np.intp)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        if len(values) > _FEW:
            # Gaps between the values show how many more the column could hold.
            gaps = np.diff(values[np.isfinite(values)].astype(np.float64))
            chances *= shares(codes) * gaps.min() / np.median(gaps)
            if (chances * sizes.sum())[sizes > 1].max() < 1e-9:
                break
        elif (finer := joined(so_far, codes)).max() > so_far.max():  # Or else it says nothing new.
            so_far, both = finer, joined(block, codes)
            if both.max() >= len(sizes) / 4:
                chances, both = chances * shares(block), codes
            block = both
    return chances * shares(block)
