"""Finding the delimiter and the header of delimited text, from its first lines."""

import contextlib
import csv
import dataclasses
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from burnjax.core import InputError
from burnjax.data.tabular.numbers import is_number
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import fold, listed, show

LINES_SEARCHED = 100

_DELIMITERS = "\t;|,"  # The comma is last, because it also stands inside numbers and text.
_NO_DELIMITER = "\x1f"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str  # "" if there is one column.
    names: list[str]
    header_row: int  # Data starts below it. Without a header it is 0, or the `sep=` line.
    header_height: int
    fields: int  # In most rows. Trailing delimiters make it more than there are names.
    has_title: bool = False


@dataclasses.dataclass(frozen=True)
class _Record:
    delimiter: str
    line: int
    height: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def extent(self) -> int:
        """The number of cells up to the last filled one."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())


def split_fields(lines: Iterable[str], delimiter: str, quotes: bool, strict: bool = True) -> Any:
    """Return a `csv.reader`."""
    return csv.reader(
        lines,
        delimiter=delimiter or _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def find_dialect(
    path: Path, lines: Sequence[str], options: FileOptions, known_names: Collection[str]
) -> Dialect:
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    skipped = max(bool(declared), (options.header_row or 1) - 1)
    delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
    readings = [list(_records(lines, skipped, each, options.quotes)) for each in delimiters]
    if not (readings := [records for records in readings if records]):
        below = f" from row {options.header_row} on" if options.header_row else ""
        if any(line.strip() for line in lines[skipped:]):  # Reading it will name the fault.
            return Dialect(delimiters[-1], [""], skipped, 0, 1)
        raise InputError(f"{path} is empty{below}, but expected a table.")
    if options.header_row == 0:
        records = max(readings, key=_regularity)
        width = _most_common_width(records)
        names = [f"column_{index}" for index in range(1, width + 1)]
        return Dialect(records[0].delimiter, names, skipped, 0, width)

    known = set(map(fold, known_names))
    header, records = _find_header(readings, known, is_first=options.header_row is not None)
    above = [record for record in records if record.line < header.line]
    if options.header_row is None:
        _check_header(path, header, above, known)
    names = header.cells[: header.extent]
    fields = _most_common_width(
        [record for record in records if record.line > header.line] or [header]
    )
    delimiter = header.delimiter if len(header.cells) > 1 else ""
    return Dialect(delimiter, names, header.line, header.height, fields, has_title=bool(above))


def _records(lines: Sequence[str], skipped: int, delimiter: str, quotes: bool) -> Iterator[_Record]:
    reader = split_fields(lines[skipped:], delimiter, quotes, strict=False)
    done = 0
    with contextlib.suppress(csv.Error):  # The delimiter may be the wrong one.
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Record(delimiter, skipped + done + 1, reader.line_num - done, cells)
            done = reader.line_num


def _most_common_width(records: list[_Record]) -> int:
    return statistics.mode(len(record.cells) for record in reversed(records))


def _regularity(records: list[_Record]) -> float:
    width = _most_common_width(records)
    return (width > 1) * statistics.fmean(len(record.cells) == width for record in records)


def _find_header(
    readings: list[list[_Record]], known: set[str], is_first: bool
) -> tuple[_Record, list[_Record]]:
    """Take the row with the most known names, and of those the first that spans the table."""

    def candidates() -> Iterator[tuple[tuple[int, ...], _Record, list[_Record]]]:
        for records in readings:
            is_table = _regularity(records) >= 0.5
            extent = statistics.mode(record.extent for record in reversed(records))
            for record in records[: 1 if is_first else None]:
                found = len(known.intersection(map(fold, record.cells)))
                spans = is_table and record.extent >= extent and 2 * record.filled > extent
                yield (found, spans, -record.line, record.filled), record, records

    return max(candidates(), key=lambda candidate: candidate[0])[1:]


def _check_header(path: Path, header: _Record, above: list[_Record], known: set[str]) -> None:
    """Refuse to take data for names, or to skip data as a title."""
    numbers = [cell.strip() for cell in header.cells if is_number(cell.strip())]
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
    for record in above:
        if record.filled >= max(header.filled, 3) and any(map(is_number, record.cells)):
            raise InputError(
                f"{path}: the column names seem to be in row {header.line}, but row {record.line} "
                "above them looks like data. Set data.header_row to the row of the names."
            )
