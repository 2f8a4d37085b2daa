"""Finding the header among the first rows of delimited text or of a sheet."""

import re
import statistics
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from burnjax.core import InputError
from burnjax.data.tabular.numbers import is_number
from burnjax.data.tabular.table import fold, listed, show

ROWS_SEARCHED = 100

_DASHES = re.compile(r"[-=\s\N{EN DASH}\N{EM DASH}]*")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]  # At least one is filled.

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def extent(self) -> int:
        """The number of cells up to the last filled one."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())


class Header(NamedTuple):
    delimiter: str  # "" if there is one column.
    names: list[str]
    last_line: int  # Data starts below it.
    fields: int  # In most rows. Trailing delimiters make it more than there are names.
    notes: list[str]


def find_header(
    path: Path, readings: dict[str, list[Row]], header_row: int | None, known_names: Collection[str]
) -> Header:
    """`readings` has the rows from `header_row` on, as each possible delimiter splits them."""
    if not (readings := {delimiter: rows for delimiter, rows in readings.items() if rows}):
        where = f" from row {header_row} on" if header_row else ""
        raise InputError(f"{path} is empty{where}, but expected a table.")
    if header_row == 0:
        delimiter, rows = max(readings.items(), key=lambda each: _regularity(each[1]))
        names = [f"column_{index + 1}" for index in range(_usual_width(rows))]
        return Header(delimiter, names, 0, len(names), [])
    known = set(map(fold, known_names))

    def candidates() -> Iterator[tuple[tuple[int, ...], str, int]]:
        """The header has the most known names, and of such rows is the first to span the table."""
        for delimiter, rows in readings.items():
            is_table = _regularity(rows) >= 0.5
            extent = statistics.mode(row.extent for row in reversed(rows))
            for index, row in enumerate(rows[: 1 if header_row else None]):
                found = len(known.intersection(map(fold, row.cells)))
                spans = is_table and row.extent >= extent and 2 * row.filled > extent
                yield (found, spans, -row.line, row.filled), delimiter, index

    _, delimiter, index = max(candidates(), key=lambda candidate: candidate[0])
    above, (header, *below) = readings[delimiter][:index], readings[delimiter][index:]
    if header_row is None:
        _check_header(path, header, above, known)
    notes = [f"Took row {header.line} as the header, and skipped what is above."] * bool(above)
    names, last_line = header.cells[: header.extent], header.last_line
    # Dashes under the header underline it, or stand for no unit. Further down they are blanks.
    if below and len(names) > 1 and _holds_units(below[0]):
        what = "dashes" if all(map(_DASHES.fullmatch, below[0].cells)) else "dashes and units"
        notes.append(f"Skipped row {(last_line := below[0].line)}, which holds only {what}.")
    delimiter = delimiter if len(header.cells) > 1 else ""
    return Header(delimiter, names, last_line, _usual_width(below or [header]), notes)


def _holds_units(row: Row) -> bool:
    others = [cell for cell in row.cells if cell.strip() not in ("", *"$€£¥₹%")]
    return bool(others) and all(map(_DASHES.fullmatch, others))


def _usual_width(rows: list[Row]) -> int:
    return statistics.mode(len(row.cells) for row in reversed(rows))


def _regularity(rows: list[Row]) -> float:
    width = _usual_width(rows)
    return (width > 1) * statistics.fmean(len(row.cells) == width for row in rows)


def _check_header(path: Path, header: Row, above: list[Row], known: set[str]) -> None:
    """Refuse to take data for names, or to skip data as a title."""
    numbers = [cell.strip() for cell in header.cells if is_number(cell)]
    found = known.intersection(map(fold, header.cells))
    is_known = len(found) > 1 or not all(map(is_number, found))  # One number may be chance.
    counts_columns = numbers == [str(index) for index in range(len(header.cells))]  # As in pandas.
    if 2 * len(numbers) >= header.filled and not is_known and not counts_columns:
        raise InputError(
            f"{path}: row {header.line} holds {listed(map(show, header.cells), 4)}, which look "
            "like data, but expected column names. If there are none, set data.header_row = 0, "
            f"which names them column_1, column_2 and so on. If these are the names, set it to "
            f"{header.line}."
        )
    for row in above:
        if row.filled >= max(header.filled, 3) and any(map(is_number, row.cells)):
            raise InputError(
                f"{path}: the column names seem to be in row {header.line}, but row {row.line} "
                "above them looks like data. Set data.header_row to the row of the names."
            )
