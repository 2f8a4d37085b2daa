"""Excel workbooks, through openpyxl."""

import dataclasses
import itertools
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from burnjax.core import InputError
from burnjax.data.tabular.header import ROWS_SEARCHED, Row, find_header
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Table, fold, show
from burnjax.data.tabular.typed import choose, from_cells

MAX_UNZIPPED_BYTES, MAX_CELLS = 2**29, 20_000_000

_UNSAVED = "#UNSAVED_FORMULA!"  # Like Excel's own error values, it matters only in a used column.


def read_workbook(path: Path, options: FileOptions, known_names: Collection[str]) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like.
            rows = _read_sheet(path, options, known_names, values=False)
            if any(_UNSAVED in cells for cells in rows.values()):
                for line, results in _read_sheet(path, options, known_names, values=True).items():
                    pairs = zip(rows.get(line, ()), results, strict=False)
                    rows[line] = [cell if result is None else result for cell, result in pairs]
    except ModuleNotFoundError:
        raise InputError(f"{path} needs openpyxl. Run: pip install 'burnjax[excel]'") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises errors of many types.
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save its table as .xlsx or CSV, without "
            "a password."
        ) from None
    rows = {line: cells for line, cells in rows.items() if any(map(_is_filled, cells))}
    width = max(map(len, rows.values()), default=0)
    rows = {line: [*cells, *[None] * (width - len(cells))] for line, cells in rows.items()}
    first = [
        Row(line, line, ["" if cell is None else str(cell) for cell in cells])
        for line, cells in itertools.islice(rows.items(), ROWS_SEARCHED)
    ]
    header = find_header(path, {"": first}, options.header_row, known_names)
    rows = {line: cells for line, cells in rows.items() if line > header.last_line}
    for line, cells in rows.items():
        if beyond := [str(x) for x in cells[len(header.names) :] if _is_filled(x)]:
            raise InputError(
                f"{path}: row {line} holds {show(beyond[0])} to the right of the named columns. "
                "Name its column, or clear the cell."
            )
    columns = list(zip(*rows.values(), strict=True))[: len(header.names)]
    table = from_cells(path, header.names, columns, options, np.array(list(rows)))
    return dataclasses.replace(table, notes=tuple(header.notes))


def _read_sheet(
    path: Path, options: FileOptions, known_names: Collection[str], values: bool
) -> dict[int, list[Any]]:
    """Return the rows by their numbers. Only with `values` do formulas give their results."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:  # It never reads more than these sizes say.
        _check_size(path, sum(x.file_size for x in archive.infolist()), MAX_UNZIPPED_BYTES, "bytes")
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
                rows[line] = list(map(_value, cells))
    return rows


def _fit(sheet: Any, known_names: Collection[str]) -> tuple[int, bool]:
    """The table's sheet has the most of the known names, and is not empty."""
    rows = list(itertools.islice(sheet.values, ROWS_SEARCHED))
    cells = {fold(cell) for row in rows for cell in row if isinstance(cell, str)}
    return len(cells.intersection(map(fold, known_names))), bool(rows)


def _value(cell: Any) -> Any:
    if cell.data_type == "f":
        return _UNSAVED
    return "" if cell.value is None and cell.data_type != "n" else cell.value  # A result of "".


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{path} expands past the limit of {limit:,} {unit}. Save it as CSV.")
