"""Deciding what each column of a table is."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.duplicates import is_counter
from burnjax.data.tabular import checks
from burnjax.data.tabular.categories import codes_among, spelling_notes
from burnjax.data.tabular.dates import holds_dates
from burnjax.data.tabular.numbers import is_number
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.table import Column, Mask, Rows, Table, listed, show

ColumnKind = Literal[
    "numeric", "categorical", "text", "identifier", "dates", "constant", "empty", "ignore"
]
Kinds = dict[str, ColumnKind]
FindColumn = Callable[[Table, list[Column], Kinds], Column]

SMALL_CARDINALITY = 20  # So many distinct values are categories, however short the table.

_ROWS_SAMPLED = 2000
_HEADINGS: dict[ColumnKind, str] = {
    "numeric": "Numeric",
    "categorical": "Categorical",
    "dates": "Dates",
    "text": "Ignored as free text, which transformer_classifier reads",
    "identifier": "Ignored as identifiers (data.numeric or data.categorical keeps one)",
    "constant": "Ignored as constant",
    "empty": "Ignored as empty, or as bytes or nested values",
    "ignore": "Ignored as data.ignore or data.split_by_group asks",
}
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|uid)|(row|s|sl|sr|serial)?[\W_]*(id|no|nr|number|names?)\.?"
    r"|#|row|index|idx|unnamed(_1|: \d+)|__index_level_\d+__)|.*[a-z]I[dD]"
)
_TIME_NAME = re.compile("year|quarter|month|week|day|date|time(stamp)?|period", re.IGNORECASE)
_AGE_NAME = re.compile(r"(?<![a-z])age(?![a-z])", re.IGNORECASE)


class Inputs(NamedTuple):
    """The names of the columns that an encoder takes."""

    identifiers: list[str]
    notes: list[str]
    numeric: Sequence[str] = ()
    dates: Sequence[str] = ()
    categorical: Sequence[str] = ()
    text: str | None = None


def kinds_asked_for(table: Table, options: TableOptions) -> Kinds:
    """Return the kinds that the options give, by the names that the table has."""
    asked: dict[str, Iterable[str]] = {
        "target": options.targets,
        **{key: getattr(options, key) for key in ("numeric", "categorical", "dates", "ignore")},
        "text": () if options.text is None else (options.text,),
    }
    keys: dict[str, Any] = {}
    for key, names in asked.items():
        for name in (table.column(given, f"data.{key} names").name for given in names):
            if key == keys.get(name) == "target":
                raise InputError(f"data.target names {name!r} twice. Take one out.")
            if keys.setdefault(name, key) != key:
                task = " data.task says what the target is." if keys[name] == "target" else ""
                raise InputError(
                    f"data.{keys[name]} and data.{key} both name the column {name!r}, but a "
                    f"column has one role. Take it out of one.{task}"
                )
    if options.split_by_group:  # No held-out row would have a group that was seen.
        group = table.column(options.split_by_group, "data.split_by_group names")
        keys.setdefault(group.name, "ignore")
    return {name: key for name, key in keys.items() if key != "target"}


def choose_inputs(
    table: Table,
    options: TableOptions,
    asked: Kinds,
    find_text: FindColumn | None,
    labels: NDArray[Any] | None,
) -> Inputs:
    """With `find_text`, the column that it finds is the only input. `labels` are the classes."""
    columns = table.others(options.targets)
    if find_text:
        text = find_text(table, columns, asked).name
        note = f"The input is {text!r}. No other column is used."
        return Inputs([x.name for x in columns if has_id_name(x)], [note], text=text)
    remarks: list[str] = []
    kinds: dict[ColumnKind, list[str]] = {kind: [] for kind in _HEADINGS}
    identifiers = []
    for column in columns:
        kind = asked.get(column.name) or _infer(column, remarks)
        is_free = kind == "numeric" and column.name not in asked and len(columns) > 1
        if is_free and _numbers_the_rows(column, columns, labels):
            kind = "identifier"
        kinds[kind].append(column.name)
        if kind == "identifier" or (kind == "ignore" and has_id_name(column)):
            identifiers.append(column.name)
    notes = [
        f"{_HEADINGS[kind]}: {listed(_describe(x, kind) for x in table.select(names))}."
        for kind, names in kinds.items()
        if names
    ]
    notes += remarks
    for column in table.select(kinds["categorical"]):
        notes += spelling_notes(column)
    if not (kinds["numeric"] or kinds["dates"] or kinds["categorical"]):
        problem = f"{table.path} has no numeric or categorical column besides the target."
        raise InputError("\n  ".join([problem, *notes]))
    return Inputs(identifiers, notes, kinds["numeric"], kinds["dates"], kinds["categorical"])


def find_text(table: Table, columns: list[Column], asked: Kinds) -> Column:
    """Return the column for a text model: the only one of prose, or else the only one of words."""
    if named := [column for column in columns if asked.get(column.name) == "text"]:
        return named[0]
    words = [
        column
        for column in columns
        if column.name not in asked
        and column.distinct > 1
        and not (all(map(is_number, column.sample)) or has_id_name(column) or holds_dates(column))
    ]
    prose = list(filter(_is_prose, words))
    plausible = list(filter(is_mostly_distinct, prose)) or prose or words
    if len(plausible) != 1:
        found = (
            f"may be any of {listed(show(c.name) for c in plausible)}" if words else "is unclear"
        )
        raise InputError(f"{table.path}: the column of text {found}. Name it in data.text.")
    return plausible[0]


def has_id_name(column: Column) -> bool:
    return bool(_ID_NAME.fullmatch(column.name))


def may_be_times(column: Column) -> bool:
    is_named = bool(_TIME_NAME.fullmatch(column.name))
    return is_named or may_be_years(column) or _may_be_serial_dates(column)


def may_be_years(column: Column) -> bool:
    x = column.numbers
    is_in_range = np.fmin.reduce(x) >= 1800 and np.fmax.reduce(x) <= 2100
    return bool(is_in_range and not has_id_name(column) and not (x % 1 > 0).any())


def _may_be_serial_dates(column: Column) -> bool:
    low, high = np.fmin.reduce(column.numbers), np.fmax.reduce(column.numbers)
    return bool(low > 32_000 and high < 51_000)  # From 1987 to 2039.


def is_sorted_by_class(labels: NDArray[Any]) -> bool:
    changes = np.count_nonzero(np.diff(labels))
    return bool(4 * changes < len(labels) and changes + 1 == len(np.unique(labels)))


def _numbers_the_rows(column: Column, columns: list[Column], labels: NDArray[Any] | None) -> bool:
    """A counter is in order, or else shows an order by class that the table had before.

    Years and ages count up too, so they need that second sign, as do equal steps other than one.
    """
    numbers = column.numbers[rows := _rows_without_duplicates(column, columns)]
    steps = np.diff(numbers)
    is_in_order = (steps >= 0).all() or (steps <= 0).all()
    if is_counter(numbers):
        if is_in_order and not (may_be_times(column) or _AGE_NAME.search(column.name)):
            return True
    elif not (len(steps) >= SMALL_CARDINALITY and steps[0] % 1 == 0 and (steps == steps[0]).all()):
        return False
    return labels is not None and is_sorted_by_class(labels[rows][numbers.argsort()])


def _rows_without_duplicates(column: Column, columns: list[Column]) -> Rows:
    """Return the rows that have a number. A copy of a whole row repeats its counter too."""
    rows = np.flatnonzero(~np.isnan(column.numbers))
    if not is_counter(np.unique(column.numbers[rows])):
        return rows
    _, first, inverse = np.unique(column.numbers[rows], return_index=True, return_inverse=True)
    originals = rows[first[inverse]]
    are_copies = all(x.cells.take(rows).equals(x.cells.take(originals)) for x in columns)
    return rows[np.sort(first)] if are_copies else rows


def is_mostly_distinct(column: Column) -> bool:
    is_unique = column.distinct == len(column.lines) > 2
    return is_unique or column.distinct > max(SMALL_CARDINALITY, (~column.is_blank).sum() / 2)


def are_typos(column: Column, odd: Mask) -> bool:
    """Tell faults in a column of numbers from levels such as `3+` and codes such as `A/5 21`."""
    is_value, words = ~np.isnan(column.numbers), column.take(odd)
    if column.take(is_value).distinct > SMALL_CARDINALITY // 2:
        return bool(words.distinct <= 5 or is_value.sum() >= 4 * odd.sum())
    return bool(is_value.sum() > 2 * odd.sum() and min(words.counts.values()) <= 2)


def are_codes(column: Column) -> bool:
    """Tell numbers that name things, as 3.1 beside 3.10, from measurements in mixed spellings."""
    some = column.take(np.arange(0, len(column.lines), len(column.lines) // _ROWS_SAMPLED + 1))
    is_padded = some.matches(r"^0\d").any()
    if not is_padded and some.distinct > SMALL_CARDINALITY:
        return False
    codes = () if is_mostly_distinct(column) else codes_among(column.counts)
    if column.distinct > SMALL_CARDINALITY:
        return any(re.match(r"0\d", cell) for cell in codes)
    return bool(codes)


def _infer(column: Column, remarks: list[str]) -> ColumnKind:
    if column.is_blank.all():
        return "empty"
    checks.refuse_errors(column)
    is_plainly_varied = column.is_blank.any() or column.cells[0] != column.cells[-1]
    if not is_plainly_varied and column.distinct == 1:
        return "constant"
    if holds_dates(column):
        return "dates"
    if not np.isnan(column.numbers).all():
        if not (odd := column.is_stray).any():
            return _kind_of_numbers(column, remarks)
        # Many fractions show a measurement, which must not be dropped as an identifier.
        is_measured = (column.numbers % 1 > 0).mean() > 0.1 and is_mostly_distinct(column)
        if is_measured or are_typos(column, odd):
            advice = "If these are not numbers, list the column in data.categorical or data.ignore."
            checks.only_numbers(column, odd, advice)
        if not _is_prose(column):
            remarks.append(f"Not read as numbers, because {column.first(odd)}.")
    if is_mostly_distinct(column):
        return "text" if _is_prose(column) else "identifier"
    return "categorical"


def _kind_of_numbers(column: Column, remarks: list[str]) -> ColumnKind:
    numbers = column.numbers
    if _may_be_serial_dates(column):
        remarks.append(f"If {column.name!r} holds Excel's serial dates, list it in data.dates.")
    if are_codes(column):
        return "categorical"
    if (np.floor(numbers) < numbers).any():
        return "numeric"
    if has_id_name(column) and column.distinct > 0.9 * len(numbers):
        return "identifier"
    if column.matches(r"^0\d+$").any() and len(set(map(len, column.sample))) == 1:  # Postcodes.
        return "identifier" if is_mostly_distinct(column) else "categorical"
    return "numeric"


def _is_prose(column: Column) -> bool:
    # Chinese and Japanese have no spaces, and about two characters to a word.
    words = (len(c.split()) + sum(x >= "\u3000" for x in c[:9]) / 2 for c in column.sample)
    return statistics.fmean(words) >= 3


def _describe(column: Column, kind: ColumnKind) -> str:
    if kind == "categorical":
        return f"{show(column.name)} ({column.as_words.distinct:,})"
    examples = column.sample[:1] if kind in ("identifier", "dates") else []
    return show(column.name) + "".join(f" (such as {show(cell)})" for cell in examples)
