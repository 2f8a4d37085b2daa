"""Typed values, from Parquet or SQLite, as text cells, so that every format is inferred alike."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Chunk, Table, gather, listed, show


def gather_typed(
    path: Path, names: list[str], batches: Iterable[Sequence[Sequence[Any]]], options: FileOptions
) -> Table:
    """Build a table from batches of rows, each a sequence of columns."""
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
