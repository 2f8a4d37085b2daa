"""SQLite databases, opened read-only."""

import contextlib
import sqlite3
from pathlib import Path

from burnjax.core.errors import InputError, suggest
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Table, rows_in_a_chunk
from burnjax.data.tabular.typed_columns import gather_typed


def read_sqlite(path: Path, options: FileOptions) -> Table:
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            name = _choose_table(path, database, options.table).replace('"', '""')
            cursor = database.execute(f'SELECT * FROM "{name}"')
            names = [description[0] for description in cursor.description]
            batches = iter(lambda: cursor.fetchmany(rows_in_a_chunk(len(names))), [])
            return gather_typed(path, names, (list(zip(*b, strict=True)) for b in batches), options)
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
