"""Faults of a table that would otherwise give a score, and a wrong one."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from burnjax.core import InputError
from burnjax.data.tabular import numbers
from burnjax.data.tabular.table import Column, Mask, Numbers, Table

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_MIN_TERMS = 5  # Fewer add up by chance.
_ERROR_VALUE = (
    r"^#(DIV/0!|NAME\?|(VALUE|REF|NUM|NULL|SPILL|CALC|WERT|BEZUG|ZAHL|UNSAVED_FORMULA)!)$"
)
_CELLS_SAMPLED = 1000


def refuse_errors(column: Column) -> None:
    if column.is_text and pc.any(pc.starts_with(column.raw, "#")).as_py():
        column.refuse(
            column.matches(_ERROR_VALUE),
            "which a spreadsheet has not worked out. Mend the formula and save the file from the "
            "spreadsheet, or list this value in data.missing.",
        )


def only_numbers(column: Column, odd: Mask | None = None, otherwise: str = "") -> Numbers:
    column.refuse(
        column.is_stray if odd is None else odd,
        "but expected a finite number, written like the rest of the column. Correct it, or list it "
        f"in data.missing if it means a blank. {otherwise}",
    )
    return column.numbers


def find_decimal(table: Table, columns: Iterable[Column], default: str | None = None) -> str | None:
    """Return the decimal mark that these columns show, or None if none is needed.

    `1,234` shows nothing. `default` settles that, and otherwise it is an error.
    """
    shown: dict[str, str] = {}
    unclear = None
    for column in filter(_is_mostly_written_numbers, columns):
        for row in _rows_with_marks(column):
            if len(marks := numbers.marks_that_fit(cell := column.text[row].as_py())) == 1:
                shown.setdefault(marks[0], column.first(row))
                break
            # Only where semicolons suggest decimal commas is there any doubt about 1.234.
            doubts_point = table.delimiter == ";" or default == ","
            if marks and ("," in cell or ("." in cell and doubts_point)):
                unclear = unclear or column.first(row)
    if len(shown) == 2:
        raise InputError(
            f"{table.path}: {shown['.']}, as with a decimal point, but {shown[',']}, as with a "
            "decimal comma. Correct one, or list its column in data.categorical or data.ignore."
        )
    if unclear and not shown and not default:
        raise InputError(
            f"{table.path}: {unclear}, whose mark may be a decimal one or separate thousands. "
            'Set data.decimal = "." or ",".'
        )
    return next(iter(shown), default if unclear else None)


def _rows_with_marks(column: Column) -> Iterator[int]:
    yield 0  # It usually settles the mark, which spares the search.
    yield from np.flatnonzero(column.matches("[.,]"))[:_CELLS_SAMPLED].tolist()


def _is_mostly_written_numbers(column: Column) -> bool:
    cells = set(column.cells.drop_null()[:100].to_pylist())
    cells = {x for x in cells if isinstance(x, str) and x.lower() not in numbers.PLACEHOLDERS}
    return 2 * sum(map(numbers.is_number, cells)) >= len(cells) > 0


def refuse_totals(table: Table, only_if_sure: bool = False) -> None:
    """Refuse a last row that is labelled as a total, or half of whose numbers are sums.

    With `only_if_sure`, it takes both.
    """
    last = [(column, str(column.cells[-1].as_py())) for column in table.columns.values()]
    labels = [column for column, cell in last if _TOTAL.fullmatch(cell) and column.counts[cell] < 2]
    if only_if_sure and not labels:
        return
    numeric = [column for column, cell in last if numbers.is_number(cell)]
    sums = [column for column in numeric if _ends_with_sum(np.nan_to_num(column.numbers))]
    adds_up = bool(sums) and 2 * len(sums) >= len(numeric)
    if len(table) > 2 and (adds_up or (labels and not only_if_sure)):
        raise InputError(
            f"{table.path}: {(labels or sums)[0].first(-1)}, so it seems to sum up the rows above. "
            f"Set data.last_row = {table.lines[-1] - 1} to leave it out, or {table.lines[-1]} if "
            "it is data."
        )


def _ends_with_sum(values: Numbers) -> bool:
    above, last = values[:-1], values[-1]
    if np.count_nonzero(above) < _MIN_TERMS or abs(last) <= np.abs(above).max():
        return False
    return bool(np.isclose(above.sum(), last, rtol=1e-3, atol=0))  # The cells may be rounded.
