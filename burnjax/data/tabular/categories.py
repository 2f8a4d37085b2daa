"""When two cells are one category."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from burnjax.data.tabular.table import Column, listed, show

# 1,000 is left as text: it may be one or a thousand.
_NUMBER = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_BOOLEANS = {"false": Decimal(0), "true": Decimal(1)}
_TRUTHS: dict[object, bool] = dict.fromkeys([1, "yes", "y", "t", "positive", "pos"], True)
_TRUTHS |= dict.fromkeys([0, -1, "no", "n", "f", "negative", "neg"], False)


def identity(cell: str) -> Decimal | str:
    """Formats and programs respell cells, so 1, 1.0, 01 and TRUE have one identity."""
    if _NUMBER.fullmatch(cell):
        return Decimal(cell.replace(",", "."))
    return _BOOLEANS.get(cell.lower(), cell.replace("\N{NO-BREAK SPACE}", " "))


def truth(cell: str) -> bool | None:
    """Whether the cell says yes, says no, or neither."""
    return _TRUTHS.get(identity(cell.lower()))


def tally(column: Column) -> dict[str, int]:
    """Count the rows of each category, the blank too, under the spelling that comes first."""
    spellings: dict[Decimal | str, str] = {}
    counts: dict[str, int] = {}
    for cell, count in column.counts.items():
        name = spellings.setdefault(identity(cell), cell)
        counts[name] = counts.get(name, 0) + count
    return counts


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Numbers come first, by value."""
    return tuple(sorted(names, key=lambda name: (isinstance(identity(name), str), identity(name))))


def look_up(column: Column, names: Sequence[str]) -> NDArray[np.int32]:
    """Return the index in `names` of each row's cell, or -1."""
    indices = {identity(name): at for at, name in enumerate(names)}
    indices |= {name: at for at, name in enumerate(names)}  # Older runs told more spellings apart.
    return column.map(lambda cell: indices.get(cell, indices.get(identity(cell), -1)), np.int32)


def spelling_notes(column: Column) -> list[str]:
    """Tell of spellings that were merged, and of those kept apart that may be typos."""
    first: dict[Decimal | str, str] = {}
    merged: list[str] = []
    apart: list[str] = []
    for cell in filter(None, column.counts):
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
