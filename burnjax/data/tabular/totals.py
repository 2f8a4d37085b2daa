"""Noticing a row of totals below the data."""

import re

import numpy as np

from burnjax.core import InputError
from burnjax.data.tabular.numbers import is_number, parse_numbers
from burnjax.data.tabular.table import Column, Table

_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_MIN_TERMS = 5  # Fewer add up by chance.


def refuse_totals(table: Table, decimal: str) -> None:
    """Refuse a last row that is labelled as a total, or half of whose numbers are sums."""
    last = [(column, column.values[column.codes[-1]]) for column in table.columns.values()]
    labels = [column for column, cell in last if _LABEL.fullmatch(cell) and _ends_uniquely(column)]
    numeric = [column for column, cell in last if is_number(cell)]
    sums = [column for column in numeric if _ends_with_sum(column, decimal)]
    if labels or (sums and 2 * len(sums) >= len(numeric)):
        column = (labels or sums)[0]
        raise InputError(
            f"{table.path}: {table.first_cell(column, int(column.codes[-1]))}, so it seems to sum "
            f"up the rows above. Set data.last_row = {table.lines[-1] - 1} to leave it out, or "
            f"{table.lines[-1]} if it is data."
        )


def _ends_uniquely(column: Column) -> bool:
    return len(column.codes) > 2 and bool(column.counts[column.codes[-1]] == 1)


def _ends_with_sum(column: Column, decimal: str) -> bool:
    if not _ends_uniquely(column):
        return False
    numbers = np.nan_to_num(parse_numbers(column, decimal)[column.codes])
    above, last = numbers[:-1], numbers[-1]
    if np.count_nonzero(above) < _MIN_TERMS or abs(last) <= np.abs(above).max():
        return False
    return bool(np.isclose(above.sum(), last, rtol=1e-3, atol=0))  # The cells may be rounded.
