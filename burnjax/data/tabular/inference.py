"""Deciding what each column of a table is."""

import re
import statistics
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.tabular.categories import spelling_notes
from burnjax.data.tabular.numbers import (
    is_number,
    neither_numbers_nor_placeholders,
    not_a_number,
    parse_numbers,
)
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.table import Column, Mask, Table, listed, show

ColumnKind = Literal[
    "numeric", "categorical", "text", "identifier", "date", "constant", "empty", "ignore"
]

SMALL_CARDINALITY = 20  # So many distinct values are categories, however short the table.

_HEADINGS: dict[ColumnKind, str] = {
    "numeric": "Numeric",
    "categorical": "Categorical",
    "text": "Ignored as free text, which transformer_classifier reads",
    "identifier": "Ignored as identifiers (data.numeric or data.categorical keeps one)",
    "date": "Ignored as dates or times (data.categorical keeps one)",
    "constant": "Ignored as constant",
    "empty": "Ignored as empty",
    "ignore": "Ignored as data.ignore asks",
}
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|uid)|(row|s|sl|sr|serial)?[\W_]*(id|no|nr|number|names?)\.?"
    r"|#|row|index|idx|unnamed(_1|: \d+)|__index_level_\d+__)|.*[a-z]I[dD]"
)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2}|\d\d?[- ][A-Z][a-z]{2,8}[- ]\d{2,4}"
    r"|[A-Z][a-z]{2,8} \d\d?, \d{4})([ T]\d\d?:\d\d.{0,20})?|\d\d?:\d\d:\d\d(\.\d+)?"
)
_VALUES_SAMPLED = 1000


class Inferred(NamedTuple):
    kinds: dict[str, ColumnKind]
    notes: list[str]


def kinds_asked_for(table: Table, options: TableOptions) -> dict[str, ColumnKind]:
    """Return the kinds that the options give, by the names that the table has."""
    keys = {table.column(options.target, "data.target names").name: "target"}
    asked: dict[ColumnKind, Iterable[str]] = {
        "numeric": options.numeric,
        "categorical": options.categorical,
        "ignore": options.ignore,
        "text": () if options.text is None else (options.text,),
    }
    kinds: dict[str, ColumnKind] = {}
    for kind, names in asked.items():
        for given in names:
            name = table.column(given, f"data.{kind} names").name
            if keys.setdefault(name, kind) != kind:
                task = " data.task says what the target is." if keys[name] == "target" else ""
                raise InputError(
                    f"data.{keys[name]} and data.{kind} both name the column {name!r}, but a "
                    f"column has one role. Take it out of one.{task}"
                )
            kinds[name] = kind
    return kinds


def infer_kinds(
    table: Table, columns: list[Column], asked: dict[str, ColumnKind], decimal: str
) -> Inferred:
    remarks: list[str] = []
    kinds = {c.name: asked.get(c.name) or _infer(table, c, decimal, remarks) for c in columns}
    notes = []
    for kind, heading in _HEADINGS.items():
        if chosen := [column for column in columns if kinds[column.name] == kind]:
            notes.append(f"{heading}: {listed(_describe(column, kind) for column in chosen)}.")
    for column in columns:
        if kinds[column.name] == "categorical":
            remarks += spelling_notes(column)
    return Inferred(kinds, notes + remarks)


def find_text(table: Table, columns: list[Column], asked: dict[str, ColumnKind]) -> Column:
    """Return the column for a text model: the only one of prose, or else the only one of words."""
    for column in columns:
        if asked.get(column.name) == "text":
            return column
    words = [
        column
        for column in columns
        if column.name not in asked
        and column.distinct > 1
        and not all(is_number(cell) or _DATE.fullmatch(cell) for cell in _sample(column))
        and not _ID_NAME.fullmatch(column.name)
    ]
    prose = list(filter(_is_prose, words))
    plausible = list(filter(is_mostly_distinct, prose)) or prose or words
    if len(plausible) != 1:
        found = (
            f"may be any of {listed(show(c.name) for c in plausible)}" if words else "is unclear"
        )
        raise InputError(f"{table.path}: the column of text {found}. Name it in data.text.")
    return plausible[0]


def is_mostly_distinct(column: Column) -> bool:
    is_unique = column.distinct == len(column.codes) > 2
    return is_unique or column.distinct > max(SMALL_CARDINALITY, column.counts[1:].sum() / 2)


def are_typos(column: Column, numbers: NDArray[np.float64], odd: Mask) -> bool:
    """Tell faults in a column of numbers from levels such as `3+` and codes such as `A/5 21`."""
    is_value = ~np.isnan(numbers)
    good, bad = column.counts[is_value].sum(), column.counts[odd].sum()
    if is_value.sum() > SMALL_CARDINALITY // 2:
        return bool(odd.sum() <= 5 or good >= 4 * bad)
    return bool(good > 2 * bad and column.counts[odd].min() <= 2)


def _infer(table: Table, column: Column, decimal: str, remarks: list[str]) -> ColumnKind:
    if column.distinct == 0:
        return "empty"
    if column.counts.max() == len(table):
        return "constant"
    numbers = parse_numbers(column, decimal)
    odd = neither_numbers_nor_placeholders(column, numbers)
    if not np.isnan(numbers).all():
        if not odd.any():
            return _kind_of_numbers(column, numbers[column.codes], remarks)
        if are_typos(column, numbers, odd):
            otherwise = (
                "If these are not numbers, list the column in data.categorical or data.ignore."
            )
            raise not_a_number(table, column, odd, otherwise)
        if not _is_prose(column):
            remarks.append(f"Not read as numbers, because {table.first_cell(column, odd)}.")
    if statistics.fmean(bool(_DATE.fullmatch(cell)) for cell in _sample(column)) > 0.9:
        return "date"
    if is_mostly_distinct(column):
        return "text" if _is_prose(column) else "identifier"
    return "categorical"


def _kind_of_numbers(
    column: Column, numbers: NDArray[np.float64], remarks: list[str]
) -> ColumnKind:
    if (numbers % 1 > 0).any():
        return "numeric"
    if _ID_NAME.fullmatch(column.name) and column.distinct > 0.9 * len(numbers):
        return "identifier"
    cells = _sample(column)
    is_padded = len(set(map(len, cells))) == 1 and any(re.fullmatch(r"0\d+", c) for c in cells)
    if is_padded:  # Such as postcodes.
        return "identifier" if is_mostly_distinct(column) else "categorical"
    if len(numbers) > SMALL_CARDINALITY and (np.diff(numbers) == 1).all():
        remarks.append(
            f"{column.name!r} counts up by one. If it only numbers the rows, list it in "
            "data.ignore: in a sorted table it gives the target away."
        )
    return "numeric"


def _is_prose(column: Column) -> bool:
    # Chinese and Japanese have no spaces, and about two characters to a word.
    words = (
        len(c.split()) + sum(letter >= "\u3000" for letter in c[:9]) / 2 for c in _sample(column)
    )
    return statistics.fmean(words) >= 3


def _sample(column: Column) -> list[str]:
    return list(column.values[1 :: column.distinct // _VALUES_SAMPLED + 1].tolist())


def _describe(column: Column, kind: ColumnKind) -> str:
    if kind == "categorical":
        return f"{show(column.name)} ({column.distinct:,})"
    example = f" (such as {show(column.values[1])})" if kind == "identifier" else ""
    return show(column.name) + example
