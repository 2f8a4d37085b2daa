"""Excel workbooks, through openpyxl."""

import dataclasses
import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from burnjax.core import InputError
from burnjax.data.tabular.header import ROWS_SEARCHED, Row, find_header
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Column, Table, fold, show
from burnjax.data.tabular.typed import choose, from_cells

MAX_UNZIPPED_BYTES, MAX_CELLS = 2**29, 20_000_000

_UNSAVED = "#UNSAVED_FORMULA!"  # Like Excel's own error values, it matters only in a used column.
_FULL_CALC_ON_LOAD = re.compile(rb"""\sfullCalcOnLoad=["'](1|true)""")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


class _Sheet(NamedTuple):
    rows: dict[int, list[Any]]  # By their numbers.
    merged: list[tuple[int, int, int, int]]  # The left, top, right and bottom cells, from 1.
    unix_epoch_serial: int
    is_uncalculated: bool  # The program that saved it left the formulas to the next one.


def read_workbook(
    path: Path, options: FileOptions, known_names: Collection[str], version: int
) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like.
            read = functools.partial(_read_sheet, path, options, known_names, version)
            sheet = read(values=False)
            if any(_UNSAVED in cells for cells in sheet.rows.values()):
                _fill_in_results(sheet, read(values=True).rows)
    except ModuleNotFoundError:
        raise InputError(f"{path} needs openpyxl. Run: pip install 'burnjax[excel]'") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises errors of many types.
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save its table as .xlsx or CSV, without "
            "a password."
        ) from None
    rows = {line: cells for line, cells in sheet.rows.items() if any(map(_is_filled, cells))}
    width = max(map(len, rows.values()), default=0)
    rows = {line: [*cells, *[None] * (width - len(cells))] for line, cells in rows.items()}
    first = [
        Row(line, line, ["" if cell is None else str(cell) for cell in cells])
        for line, cells in itertools.islice(rows.items(), ROWS_SEARCHED)
    ]
    header = find_header(path, {"": first}, options.header_row, known_names)
    rows = {line: cells for line, cells in rows.items() if line > header.last_line}
    _fill_in_merged(path, rows, sheet.merged, header.names)
    for line, cells in rows.items():
        if beyond := [str(x) for x in cells[len(header.names) :] if _is_filled(x)]:
            raise InputError(
                f"{path}: row {line} holds {show(beyond[0])} to the right of the named columns. "
                "Name its column, or clear the cell."
            )
    columns = list(zip(*rows.values(), strict=True))[: len(header.names)]
    table = from_cells(path, header.names, columns, options, np.array(list(rows)), version)
    dated = {
        name: dataclasses.replace(column, unix_epoch_serial=sheet.unix_epoch_serial)
        for name, column in table.columns.items()
    }
    return dataclasses.replace(table, columns=dated, notes=tuple(header.notes))


def _fill_in_results(sheet: _Sheet, results: dict[int, list[Any]]) -> None:
    """Programs that calculate nothing save 0 for each formula, unless they are given its result."""
    formulas = [
        (cells, at, results[line][at])
        for line, cells in sheet.rows.items()
        for at, cell in enumerate(cells)
        if cell == _UNSAVED and results[line][at] is not None
    ]
    calculated = {at for _, at, result in formulas if result or not sheet.is_uncalculated}
    for cells, at, result in formulas:
        if at in calculated:
            cells[at] = result


def _fill_in_merged(
    path: Path,
    rows: dict[int, list[Any]],
    merged: list[tuple[int, int, int, int]],
    names: list[str],
) -> None:
    """Give each cell of a merged range the value of its first, which alone is stored."""
    area = sum((right - left + 1) * (bottom - top + 1) for left, top, right, bottom in merged)
    _check_size(path, area, MAX_CELLS, "cells")
    for left, top, right, bottom in sorted(merged, key=lambda each: each[1]):  # From the top down.
        if top not in rows or left > len(rows[top]):
            continue
        if left < right and sum(map(_is_filled, rows[top])) == 1:  # A heading or a footnote.
            continue
        # A column without a name only widens its neighbour.
        others = [at for at in range(left, min(right, len(names))) if names[at].strip()]
        for line in filter(rows.__contains__, range(top, bottom + 1)):
            for at in (left - 1, *others):
                rows[line][at] = rows[top][left - 1]


def _read_sheet(
    path: Path, options: FileOptions, known_names: Collection[str], version: int, values: bool
) -> _Sheet:
    """Only with `values` do formulas give their results."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:  # It never reads more than these sizes say.
        _check_size(path, sum(x.file_size for x in archive.infolist()), MAX_UNZIPPED_BYTES, "bytes")
        # openpyxl reports this flag as set wherever it is absent.
        parts = (archive.read(x) for x in archive.namelist() if x.endswith("/workbook.xml"))
        is_uncalculated = any(map(_FULL_CALC_ON_LOAD.search, parts))
    with path.open("rb") as file:  # openpyxl judges a path by its suffix.
        book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state them wrongly.
        fits = {
            x.title: _fit(x, known_names) for x in book.worksheets if x.sheet_state == "visible"
        }
        likely = [title for title, fit in fits.items() if fit == max(fits.values())]
        sheet = book[choose(path, "sheet", options.sheet, likely, book.sheetnames)]
        rows, width, first = {}, 1, options.header_row or 1
        for line, cells in enumerate(sheet.iter_rows(first, options.last_row), first):
            _check_size(path, line * (width := max(width, len(cells))), MAX_CELLS, "cells")
            if cells:
                rows[line] = [_value(cell, book.epoch, version) for cell in cells]
        if version < 3:
            return _Sheet(rows, [], Column.unix_epoch_serial, is_uncalculated=False)
        with sheet._get_source() as source:  # A read-only sheet does not list its merged cells.
            ranges = [x.decode() for x in _MERGED_RANGE.findall(source.read())]
    merged = list(map(openpyxl.utils.range_boundaries, ranges))
    return _Sheet(rows, merged, (datetime.datetime(1970, 1, 1) - book.epoch).days, is_uncalculated)


def _fit(sheet: Any, known_names: Collection[str]) -> tuple[int, bool]:
    """The table's sheet has the most of the known names, and is not empty."""
    rows = list(itertools.islice(sheet.values, ROWS_SEARCHED))
    cells = {fold(cell) for row in rows for cell in row if isinstance(cell, str)}
    return len(cells.intersection(map(fold, known_names))), bool(rows)


def _value(cell: Any, epoch: datetime.datetime, version: int) -> Any:
    if cell.data_type == "f":
        return _UNSAVED
    if version >= 3 and isinstance(cell.value, datetime.datetime) and cell.value.year < 1905:
        from openpyxl.styles.numbers import is_datetime
        from openpyxl.utils.datetime import to_excel

        # A duration of a day or more in a format such as h:mm, which openpyxl takes for a date.
        if is_datetime(cell.number_format.lower()) == "time":
            return datetime.timedelta(seconds=round(86_400 * to_excel(cell.value, epoch), 3))
    return "" if cell.value is None and cell.data_type != "n" else cell.value  # A result of "".


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{path} expands past the limit of {limit:,} {unit}. Save it as CSV.")
