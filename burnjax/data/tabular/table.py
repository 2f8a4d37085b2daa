"""A table in memory: columns of text cells, each held as codes into its distinct values."""

import dataclasses
import functools
import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from burnjax.core.errors import InputError, suggest

MAX_COLUMNS = 50_000

_CELLS_IN_A_CHUNK = 2**17
_STRINGS = np.dtypes.StringDType()

Codes = NDArray[np.int32]
Mask = NDArray[np.bool_]
Chunk = tuple[Sequence[int], Iterable[Sequence[str]]]  # Row numbers, and each column's cells.


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    values: NDArray[Any]  # The distinct cells. The first is always "", the blank.
    codes: Codes

    @functools.cached_property
    def counts(self) -> NDArray[np.intp]:
        """How many rows hold each value."""
        return np.bincount(self.codes, minlength=len(self.values))

    @property
    def distinct(self) -> int:
        """The number of values besides the blank."""
        return len(self.values) - 1

    def take(self, rows: NDArray[Any]) -> Self:
        """Return those rows, without the values that only other rows hold."""
        codes = self.codes[rows]
        kept = np.bincount(codes, minlength=len(self.values)) > 0
        kept[0] = True
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        return dataclasses.replace(self, values=self.values[kept], codes=renumbered[codes])


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Column]
    lines: NDArray[np.int64]  # The line of the file on which each row starts.
    delimiter: str | None = None  # "" for text of one column, and None for Parquet and SQLite.
    notes: tuple[str, ...] = ()
    exact_names: frozenset[str] = frozenset()  # These columns answer to no other letter case.

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: NDArray[Any]) -> Self:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, lines=self.lines[rows])

    def contents(self) -> Iterator[Any]:
        """Yield texts and arrays that together say what every cell holds."""
        for name, column in self.columns.items():
            yield from (json.dumps([name, column.values.tolist()]), column.codes)

    def find(self, name: str) -> Column | None:
        """Return the column of that name, or else the only one that differs in letter case."""
        alike = self._by_folded_name.get(fold(name), [])
        return self.columns.get(clean(name), alike[0] if len(alike) == 1 else None)

    def column(self, name: str, asked_by: str) -> Column:
        if (column := self.find(name)) is None:
            raise InputError(
                f"{self.path} has no column {name!r}, which {asked_by}. "
                f"{suggest(name, self.columns)}"
            )
        return column

    def first_cell(self, column: Column, values: Mask | int) -> str:
        """Say where the first of the marked values, or the value of one code, stands."""
        is_marked = column.codes == values if isinstance(values, int) else values[column.codes]
        row = is_marked.argmax()
        cell = column.values[column.codes[row]]
        return f"row {self.lines[row]}, column {column.name!r} holds {show(cell)}"

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, list[Column]]:
        columns: dict[str, list[Column]] = {}
        for name, column in self.columns.items():
            if name not in self.exact_names:
                columns.setdefault(fold(name), []).append(column)
        return columns


def clean(cell: str) -> str:
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.strip())


def fold(cell: str) -> str:
    return clean(cell).casefold()


def show(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")


def listed(items: Iterable[str], limit: int = 8) -> str:
    first = list(items)
    rest = f" and {len(first) - limit:,} more" if len(first) > limit else ""
    return ", ".join(first[:limit]) + rest


def counted(count: int | np.integer[Any], noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rows_in_a_chunk(width: int) -> int:
    return max(_CELLS_IN_A_CHUNK // width, 64)


def gather(
    path: Path, names: Sequence[str], chunks: Iterable[Chunk], missing: Iterable[str]
) -> Table:
    """Build a table. Only one chunk, or one column's values, is Python objects at a time."""
    names = _checked_names(path, names)
    lines: list[NDArray[np.int64]] = []
    pieces: dict[str, list[tuple[NDArray[Any], Codes]]] = {name: [] for name in names}
    for numbers, columns in chunks:
        lines.append(np.array(numbers, np.int64))
        for name, cells in zip(names, columns, strict=True):
            pieces[name].append(_factorize(cells))
    if not lines:
        raise InputError(f"{path} has column names, but no rows of data.")
    # A column of floats spells the marker -999 as -999.0.
    blanks = {fold(marker) + end for marker in missing for end in ("", ".0")}
    joined = {name: _join(name, pieces.pop(name), blanks) for name in names}
    return Table(path, joined, np.concatenate(lines))


def _checked_names(path: Path, names: Sequence[str]) -> list[str]:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, but the limit is {MAX_COLUMNS:,}.")
    indices: dict[str, int] = {}
    for index, given in enumerate(names, 1):
        name = clean(given) or f"unnamed_{index}"
        if indices.setdefault(name, index) != index:
            raise InputError(
                f"{path}: columns {indices[name]} and {index} are both named {show(name)}. Rename "
                "one, or set data.header_row if the names are in another row."
            )
    return list(indices)


def _factorize(cells: Sequence[str]) -> tuple[NDArray[Any], Codes]:
    seen = {"": 0}
    codes = [seen.setdefault(cell, len(seen)) for cell in cells]
    return np.array(list(seen), _STRINGS), np.array(codes, np.int32)


def _join(name: str, pieces: list[tuple[NDArray[Any], Codes]], blanks: Collection[str]) -> Column:
    cells = (clean(cell) for values, _ in pieces for cell in values.tolist())
    values, codes = _factorize(["" if cell.casefold() in blanks else cell for cell in cells])
    starts = np.cumsum([0] + [len(values) for values, _ in pieces[:-1]])
    rows = [codes[start + piece] for start, (_, piece) in zip(starts, pieces, strict=True)]
    return Column(name, values, np.concatenate(rows))
