"""When two cells are one category."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from burnjax.data.tabular.table import Codes, Column, listed, show

# 1,000 is left as text: it may be one or a thousand.
_NUMBER = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"false": Decimal(0), "true": Decimal(1)}


def identity(cell: str) -> Decimal | str:
    """Formats and programs respell cells, so 1, 1.0, 01 and TRUE have one identity."""
    if _NUMBER.fullmatch(cell):
        return Decimal(cell.replace(",", "."))
    return _BOOLEANS.get(cell.lower(), cell)


def tally(column: Column) -> dict[str, int]:
    """Count the rows of each category, the blank too, under the spelling that comes first."""
    spellings: dict[Decimal | str, str] = {}
    counts: dict[str, int] = {}
    for cell, count in zip(column.values.tolist(), column.counts.tolist(), strict=True):
        if count:
            name = spellings.setdefault(identity(cell), cell)
            counts[name] = counts.get(name, 0) + count
    return counts


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Numbers come first, by value."""
    return tuple(sorted(names, key=lambda name: (isinstance(identity(name), str), identity(name))))


def look_up(column: Column, names: Sequence[str]) -> Codes:
    """Return the index in `names` of each of the column's values, or -1."""
    indices = {identity(name): index for index, name in enumerate(names)}
    return np.array([indices.get(identity(cell), -1) for cell in column.values.tolist()], np.int32)


def spelling_notes(column: Column) -> list[str]:
    """Tell of spellings that were merged, and of those kept apart that may be typos."""
    first: dict[Decimal | str, str] = {}
    merged: list[str] = []
    apart: list[str] = []
    for cell in column.values[1:].tolist():
        key = identity(cell)
        if isinstance(key, str):
            key = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".").split())
        if (other := first.setdefault(key, cell)) != cell:
            (apart if isinstance(key, str) else merged).append(f"{show(other)} and {show(cell)}")
    return [
        f"In {column.name!r}, these count as {verdict}: {listed(pairs, 3)}."
        for verdict, pairs in (("the same", merged), ("different", apart))
        if pairs
    ]
