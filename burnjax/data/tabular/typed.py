"""Parquet and SQLite. Cells are spelled as text, so that every format is inferred alike."""

import contextlib
import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from burnjax.core.errors import InputError, suggest
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Chunk, Table, gather, listed, rows_in_a_chunk, show


def read_parquet(path: Path, options: FileOptions) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{path} is a Parquet file, which needs pyarrow. Run: pip install 'burnjax[parquet]'"
        ) from None

    def cells(array: Any) -> list[Any]:
        if pyarrow.types.is_nested(array.type):
            return [b""] * len(array)
        with contextlib.suppress(pyarrow.ArrowException):  # Bytes that are not text stay bytes.
            # Arrow spells a float32 as it was typed, where Python would add digits.
            text = array.cast(pyarrow.large_string()).to_pylist()
            is_float = pyarrow.types.is_floating(array.type) or pyarrow.types.is_decimal(array.type)
            if is_float and options.decimal == ",":
                return [cell and cell.replace(".", ",") for cell in text]
            return list(text)
        return list(array.to_pylist())

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            batches = file.iter_batches(rows_in_a_chunk(len(names) or 1))
            return _gather(path, names, (list(map(cells, b.columns)) for b in batches), options)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def read_sqlite(path: Path, options: FileOptions) -> Table:
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            name = _choose_table(path, database, options.table).replace('"', '""')
            cursor = database.execute(f'SELECT * FROM "{name}"')
            names = [description[0] for description in cursor.description]
            batches = iter(lambda: cursor.fetchmany(rows_in_a_chunk(len(names))), [])
            return _gather(path, names, (list(zip(*b, strict=True)) for b in batches), options)
    except sqlite3.Error as error:
        raise InputError(f"{path} is not a readable SQLite file: {error}.") from None


def _choose_table(path: Path, database: sqlite3.Connection, wanted: str | None) -> str:
    query = "SELECT name, type FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' ORDER BY name"
    kinds = {name: kind for name, kind in database.execute(query) if kind in ("table", "view")}
    tables: list[str] = [name for name, kind in kinds.items() if kind == "table"]
    if wanted is None and len(tables) == 1:
        return tables[0]
    if wanted is None:
        raise InputError(f"{path} holds {len(tables)} tables. Set data.table. {suggest('', kinds)}")
    if wanted not in kinds:
        raise InputError(
            f"{path} has no table {wanted!r}, which data.table names. {suggest(wanted, kinds)}"
        )
    return wanted


def _gather(
    path: Path, names: list[str], batches: Iterable[Sequence[Sequence[Any]]], options: FileOptions
) -> Table:
    opaque: dict[str, None] = {}

    def spell(name: str, cell: Any) -> str:
        if isinstance(cell, bytes):
            opaque[name] = None
            return ""
        if isinstance(cell, float):
            return repr(cell).replace(".", options.decimal or ".")
        return "" if cell is None else str(cell)

    def chunks() -> Iterator[Chunk]:
        done = 0
        for columns in batches:
            count = len(columns[0]) if columns else 0
            if options.last_row:
                count = min(count, options.last_row - done)
            if count:
                named = zip(names, columns, strict=True)
                cells = [[spell(name, cell) for cell in column[:count]] for name, column in named]
                yield range(done + 1, done + count + 1), cells
            done += count

    table = gather(path, names, chunks(), options.missing)
    note = f"Read bytes and nested values as blanks, in {listed(map(show, opaque))}."
    return dataclasses.replace(table, notes=(note,)) if opaque else table
