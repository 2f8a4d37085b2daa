"""A DataFrame, dicts or texts as a table, so that they are encoded just as a file's rows are."""

import dataclasses
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from burnjax.core import InputError
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Table, listed
from burnjax.data.tabular.typed_columns import gather_typed


def table_of(rows: Any, names: Sequence[str], options: FileOptions) -> Table:
    """`names` are the columns that the model reads. If there is one, bare cells will do."""
    columns = _columns(rows, names)
    if len(lengths := {len(cells) for cells in columns.values()}) > 1:
        raise InputError(f"The columns have {sorted(lengths)} rows, but expected one length.")
    source = Path("The input")
    table = gather_typed(
        source, list(columns), [list(columns.values())], options.replace(last_row=None)
    )
    return dataclasses.replace(table, lines=np.arange(len(table)))


def _columns(rows: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    if hasattr(rows, "column_names"):  # Arrow's table, or a Hugging Face dataset.
        rows = rows.to_pydict() if hasattr(rows, "to_pydict") else rows.to_dict()
    elif hasattr(rows, "columns"):  # A DataFrame of pandas or Polars.
        rows = {name: rows[name] for name in rows.columns}
    if isinstance(rows, Mapping):
        if all(np.ndim(cells) == 1 for cells in rows.values()):
            return {str(name): _cells(cells) for name, cells in rows.items()}
        rows = [rows]
    rows = _cells([rows] if isinstance(rows, str) else rows)
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {str(key): _cells([row.get(key) for row in rows]) for key in keys}
    if len(names) == 1 and all(np.ndim(cell) == 0 for cell in rows):
        return {names[0]: rows}
    raise InputError(
        f"Got rows without column names, but the model reads {listed(names)}. Pass a DataFrame or "
        "a list of dicts."
    )


def _cells(values: Any) -> list[Any]:
    """NaN, and pandas' NA and NaT, are blanks."""
    cells = (float(str(x)) if isinstance(x, np.floating | Decimal) else x for x in values)
    return [None if type(x).__name__ == "NAType" or np.any(x != x) else x for x in cells]
