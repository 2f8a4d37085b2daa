"""Sources whose cells have types: Parquet, SQLite, JSON Lines, and rows in memory."""

import contextlib
import json
import sqlite3
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from burnjax.core.errors import InputError, suggest
from burnjax.data.tabular.conversion import make_table
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Rows, Table, listed


def read_parquet(path: Path, options: FileOptions, version: int) -> Table:
    import pyarrow.parquet  # Slow to import.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()[: options.last_row]
        return make_table(path, table.column_names, table.columns, options, version=version)
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def read_sqlite(path: Path, options: FileOptions, version: int) -> Table:
    query = "SELECT name, type FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' ORDER BY name"
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            kinds = {x: kind for x, kind in database.execute(query) if kind in ("table", "view")}
            tables = [name for name, kind in kinds.items() if kind == "table"]
            name = choose(path, "table", options.table, tables, list(kinds)).replace('"', '""')
            cursor = database.execute(f'SELECT * FROM "{name}" LIMIT {options.last_row or -1}')
            names = [description[0] for description in cursor.description]
            return from_cells(path, names, list(zip(*cursor, strict=True)), options, None, version)
    except sqlite3.Error as error:
        raise InputError(f"{path} is not a readable SQLite file: {error}.") from None


def choose(path: Path, key: str, wanted: str | None, likely: list[str], names: list[str]) -> str:
    """Return the table or sheet that the key names, or else the only likely one."""
    if wanted is None and len(likely) != 1:
        raise InputError(f"{path} holds {len(likely)} {key}s. Set data.{key}. {suggest('', names)}")
    if wanted is not None and wanted not in names:
        raise InputError(
            f"{path} has no {key} {wanted!r}, which data.{key} names. {suggest(wanted, names)}"
        )
    return wanted or likely[0]


def read_json_lines(path: Path, content: bytes, options: FileOptions, version: int) -> Table:
    """Arrow's reader would refuse a key whose type varies, and take some text for dates."""
    rows = json_lines(path, content, version)
    columns, lines = _by_key(list(rows.values())), np.array(list(rows))
    return from_cells(path, list(columns), list(columns.values()), options, lines, version)


def json_lines(path: Path, content: bytes, version: int) -> dict[int, Any]:
    """Return each line's object, by the line's number."""
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats if version >= 3 else None).decode
    rows: dict[int, Any] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        if not rows and line.lstrip().startswith(b"["):
            raise InputError(
                f"{path}: row {number} starts with '[', as a JSON array does, but expected JSON "
                "Lines. Write one object on each line, without the brackets and the commas between."
            )
        try:
            rows[number] = decode(line.decode("utf-8-sig"))  # Joined files keep their marks.
            if not isinstance(rows[number], dict):
                raise ValueError("it is no object")
        except (ValueError, RecursionError) as error:
            why = str(error).replace(": line 1 column", " at column").partition(" (char")[0]
            raise InputError(
                f"{path}: row {number} starts with {line[:30].decode(errors='replace')!r}, but "
                f'expected JSON Lines: a whole object on each line, as in {{"size": 5}} ({why}).'
            ) from None
    return rows


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return found


def from_rows(rows: Any, names: Sequence[str], options: FileOptions, version: int) -> Table:
    """Read a DataFrame, dicts, or bare cells if the model reads only one column of `names`."""
    if hasattr(rows, "column_names"):  # Arrow's table, or a Hugging Face dataset.
        rows = rows.to_pydict() if hasattr(rows, "to_pydict") else rows.to_dict()
    elif hasattr(rows, "columns"):  # A DataFrame of pandas or Polars.
        rows = {name: rows[name] for name in rows.columns}
    if not (isinstance(rows, Mapping) and all(map(_is_column, rows.values()))):
        rows = [rows] if isinstance(rows, str | Mapping) else list(rows)
        if all(isinstance(row, Mapping) for row in rows):
            rows = _by_key(rows)
        elif len(names) == 1 and not any(map(_is_column, rows)):
            rows = {names[0]: rows}
        else:
            raise InputError(
                f"Got rows without column names, but the model reads {listed(names)}. Pass a "
                "DataFrame or a list of dicts."
            )
    if len(lengths := sorted({len(cells) for cells in rows.values()})) > 1:
        raise InputError(f"The columns have {lengths} rows, but expected one length.")
    lines = np.arange(max(lengths, default=0))
    columns = list(rows.values())
    return from_cells(Path("The input"), list(map(str, rows)), columns, options, lines, version)


def from_cells(
    path: Path,
    names: list[str],
    columns: list[Any],
    options: FileOptions,
    lines: Rows | None,
    version: int,
) -> Table:
    """Build a table from columns of Python's values."""

    def spelled(cell: Any) -> str | None:
        if cell is None or type(cell).__name__ == "NAType":
            return None
        if isinstance(cell, bytes | dict) and version < 3:
            return None
        if isinstance(cell, float | np.floating | Decimal):
            return None if cell != cell else str(cell).replace(".", options.decimal or ".")
        if isinstance(cell, bytes):
            return cell.decode(errors="backslashreplace")
        return None if np.any(cell != cell) else str(cell).encode(errors="replace").decode()

    def array(cells: Any) -> Any:
        types = set(map(type, cells)) - {type(None)} if isinstance(cells, list | tuple) else set()
        kinds = [pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_list]
        if version >= 3:
            if types == {dict}:  # Their fields are never read, and need not agree.
                return pa.nulls(len(cells), pa.struct({"": pa.null()}))
            # Among durations or bytes, Arrow would take a number for ticks and a string for bytes.
            kinds += [pa.types.is_duration, pa.types.is_binary, pa.types.is_struct] * (
                len(types) < 2
            )
        # Arrow fails on most cells of several types, which are then read from their spelling.
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            typed = pa.array(cells, from_pandas=True)
            if any(is_kind(typed.type) for is_kind in kinds):
                return typed
        return pa.array(map(spelled, cells), pa.string())

    return make_table(path, names, list(map(array, columns)), options, lines, version)


def _is_column(value: Any) -> bool:
    """NumPy cannot count the dims of a list whose cells are lists of several lengths."""
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _by_key(rows: list[Any]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}
