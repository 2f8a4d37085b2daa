"""When two cells are one category."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from burnjax.data.tabular.options import DEFAULT_MISSING
from burnjax.data.tabular.table import Column, listed, show

# 1,000 is left as text: it may be one or a thousand.
_NUMBER = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
_RESPELLED = re.compile(r"^\+|[.,]0$")  # pandas writes 1 as 1.0 in a column with blanks.
_MARKERS = {marker.lower() for marker in DEFAULT_MISSING}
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


def codes_among(cells: Iterable[str]) -> set[str]:
    """Return the numbers that only their spelling tells apart, as 3.1 and 3.10, or 038 and 38."""
    by_value: dict[Decimal | str, set[str]] = {}
    for cell in filter(_NUMBER.fullmatch, cells):
        by_value.setdefault(identity(cell), set()).add(cell)
    return {
        cell
        for alike in by_value.values()
        if len({_RESPELLED.sub("", cell).replace(",", ".") for cell in alike}) > 1
        for cell in alike
    }


def holds_codes(column: Column) -> bool:
    return column.is_text and bool(codes_among(column.counts))


def markers_in(column: Column) -> dict[str, int]:
    """Count the blanks such as `NA` that may as well be words."""
    if not column.is_blank.any():
        return {}
    return {x: count for x, count in column.take(column.is_blank).as_words.counts.items() if x}


def markers_among_numbers(columns: Iterable[Column]) -> set[str]:
    """Return the markers with which the file writes the blanks of its columns of numbers."""
    return {
        marker
        for column in columns
        if column.is_text and column.is_blank.any() and not np.isnan(column.numbers).all()
        if not column.is_stray.any()
        for marker in markers_in(column)
    }


def with_markers_settled(column: Column, among_numbers: Collection[str]) -> Column:
    """`NA` is a category, unless it is how the file writes the blanks of its numbers, as R does."""
    markers, words = markers_in(column).keys(), column.as_words
    is_blank = len(markers) == 1 and markers <= set(among_numbers) and not words.is_blank.any()
    return column if is_blank else words


def tally(column: Column, by_spelling: bool = False) -> dict[str, int]:
    """Count the rows of each category, the blank too, under the spelling that comes first."""
    if by_spelling:
        return column.counts
    spellings: dict[Decimal | str, str] = {}
    counts: dict[str, int] = {}
    for cell, count in column.counts.items():
        name = spellings.setdefault(identity(cell), cell)
        counts[name] = counts.get(name, 0) + count
    return counts


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Numbers come first, by value."""
    return tuple(sorted(names, key=lambda x: (isinstance(identity(x), str), identity(x), x)))


def look_up(column: Column, names: Sequence[str], by_spelling: bool = False) -> NDArray[np.int32]:
    """Return the index in `names` of each row's cell, or -1.

    A number matches by value, unless `by_spelling` is set and the names or the cells hold codes.
    """
    exact = {name: at for at, name in enumerate(names)}
    by_value = {identity(name): at for at, name in enumerate(names)}
    if by_spelling and not column.is_text:
        _refuse_lost_spellings(column, codes_among(names))
    elif by_spelling and (codes_among(names) or holds_codes(column)):
        by_value = {key: at for key, at in by_value.items() if isinstance(key, str)}
    blank = exact.get("", -1) if column.options.missing != () and by_spelling else -1

    def index(cell: str) -> int:
        unknown = blank if cell.lower() in _MARKERS else -1
        return exact.get(cell, by_value.get(identity(cell), unknown))

    return column.map(index, np.int32)


def _refuse_lost_spellings(column: Column, codes: set[str]) -> None:
    values = set(map(identity, codes))
    column.refuse(
        column.map(lambda cell: identity(cell) in values, bool),
        f"as a number, but the model tells apart {listed(map(show, in_order(sorted(codes))))}. "
        "Store the column as text.",
    )


def spelling_notes(column: Column) -> list[str]:
    """Tell of spellings that were merged, and of those kept apart that may be typos."""
    first: dict[Decimal | str, str] = {}
    merged: list[str] = []
    apart: list[str] = []
    are_codes = holds_codes(column)
    for cell in filter(None, column.counts):
        key = identity(cell)
        if isinstance(key, str):
            key = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".").split())
        if (other := first.setdefault(key, cell)) != cell:
            pairs = apart if are_codes or isinstance(key, str) else merged
            pairs.append(f"{show(other)} and {show(cell)}")
    return [
        f"In {column.name!r}, these count as {verdict}: {listed(pairs, 3)}."
        for verdict, pairs in (("the same", merged), ("different", apart))
        if pairs
    ]
