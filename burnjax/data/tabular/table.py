"""A table in memory: Arrow columns, which know where in the file each cell stands."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from burnjax.core.errors import InputError, suggest
from burnjax.data.tabular import durations, numbers
from burnjax.data.tabular.options import DEFAULT_MISSING, MISSING_AMONG_WORDS, VERSION, FileOptions

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]
Rows = NDArray[np.intp]


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    raw: Any  # An Arrow array of numbers, lists or trimmed strings.
    path: Path
    lines: Rows
    options: FileOptions
    version: int = VERSION
    timezone: str | None = None  # That of typed times.
    duration_format: durations.Format | None = None  # If there is one, `numbers` are seconds.
    unix_epoch_serial: int = 25_569  # The serial number of 1970-01-01.
    is_opaque: bool = False  # It holds bytes or nested values, which read as blanks.

    @property
    def is_text(self) -> bool:
        return self.raw.type in (pa.string(), pa.large_string())

    @cached_property
    def cells(self) -> Any:
        """The numbers or strings, with null for each blank."""
        missing = DEFAULT_MISSING if self.options.missing is None else self.options.missing
        markers = [marker.strip().lower() for marker in missing]
        if self.is_text:
            # A column of floats spells the marker -999 as -999.0.
            blanks = ["", *markers, *(f"{marker}.0" for marker in markers)]
            lower = pc.ascii_lower if "".join(markers).isascii() else pc.utf8_lower
            is_blank = pc.is_in(lower(self.raw), pa.array(blanks))
        elif pa.types.is_nested(self.raw.type):
            return pa.nulls(len(self.raw), pa.string())
        else:
            values, marked = np.asarray(self.raw), [numbers.parse(x, ".")[0] for x in markers]
            is_blank = np.isin(values, marked) | np.isnan(values)
        return pc.if_else(is_blank, None, self.raw) if np.any(np.asarray(is_blank)) else self.raw

    @property
    def as_words(self) -> "Column":
        """The column with `NA` and `null` as words, unless `data.missing` lists them."""
        is_same = self.options.missing is not None or not self.cells.null_count
        return self if is_same else self.with_missing(MISSING_AMONG_WORDS)

    def with_missing(self, markers: Iterable[str]) -> Self:
        return dataclasses.replace(self, options=self.options.replace(missing=tuple(markers)))

    @cached_property
    def is_blank(self) -> Mask:
        if self.cells.null_count:
            return np.asarray(self.cells.is_null())
        return np.broadcast_to(False, len(self.lines))  # A view, which takes no memory.

    @cached_property
    def text(self) -> Any:
        text = self.cells if self.is_text else self.cells.cast(pa.string())
        return text.fill_null("") if text.null_count else text

    @cached_property
    def numbers(self) -> Numbers:
        """NaN stands for a blank, and for what is no number."""
        decimal = self.options.decimal or "."
        # A cast that fails is slow, so the first rows try it.
        is_plain = numbers.cast(self.cells[:100], decimal) is not None
        if not is_plain or (found := numbers.cast(self.cells, decimal)) is None:
            if format := self.duration_format:
                found = np.array([durations.parse(cell, format) for cell in self.counts])
            else:
                found = numbers.parse_all(self._values, decimal)
            if np.isnan(found).all():
                return np.broadcast_to(np.nan, len(self.lines))
            found = found[self._codes]
        return np.where(np.abs(found) <= numbers.MAX_MAGNITUDE, found, np.nan)

    @property
    def is_stray(self) -> Mask:
        """The rows that hold neither a number, nor a blank, nor a stand-in such as a dash."""
        odd: Mask = np.isnan(self.numbers) & ~self.is_blank
        return odd & ~np.asarray(numbers.is_placeholder(self.text)) if odd.any() else odd

    @cached_property
    def parsed_dates(self) -> dict[bool | None, Any]:
        """Where `dates` keeps its results, by the order of day and month that it was given."""
        return {}

    @cached_property
    def counts(self) -> dict[str, int]:
        """The rows of each distinct cell, in the order of the file. The blank is ""."""
        return dict(zip(self._values.to_pylist(), np.bincount(self._codes).tolist(), strict=True))

    @property
    def distinct(self) -> int:
        return len(self._values) - bool(self.is_blank.any())

    @property
    def sample(self) -> list[str]:
        """Up to 1,000 of the distinct cells."""
        return [x for x in self._values[:: len(self._values) // 1000 + 1].to_pylist() if x]

    def map(self, function: Callable[[str], Any], dtype: Any) -> NDArray[Any]:
        """Give each row the result for its cell, calling `function` once for each distinct one."""
        return np.asarray(np.array(list(map(function, self.counts)), dtype).take(self._codes, 0))

    def matches(self, pattern: str) -> Mask:
        """Mark the strings in which `pattern` is found. Typed numbers have no spelling."""
        if not self.is_text:
            return np.zeros(len(self.lines), bool)
        return np.asarray(pc.match_substring_regex(self.text, pattern))

    def take(self, rows: NDArray[Any]) -> Self:
        if rows.dtype == bool and rows.all():  # No copy, and what is cached stays.
            return self
        raw = self.raw.filter(rows) if rows.dtype == bool else self.raw.take(rows)
        return dataclasses.replace(self, raw=raw, lines=self.lines[rows])

    def first(self, rows: Mask | int) -> str:
        """Say where a row, or the first of the marked rows, stands, and what it holds."""
        row = rows if isinstance(rows, int) else int(rows.argmax())
        return f"row {self.lines[row]}, column {self.name!r} holds {show(self.text[row].as_py())}"

    def refuse(self, rows: Mask, problem: str) -> None:
        if rows.any():
            raise InputError(f"{self.path}: {self.first(rows)}, {problem}".strip())

    @cached_property
    def _values(self) -> Any:
        return pc.unique(self.text)

    @cached_property
    def _codes(self) -> NDArray[np.unsignedinteger[Any]]:
        smallest = np.min_scalar_type(len(self._values))
        return np.asarray(pc.index_in(self.text, self._values)).astype(smallest)


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Column]
    lines: Rows  # The line of the file on which each row starts.
    delimiter: str | None = None  # "" for text of one column, and None for other formats.
    notes: tuple[str, ...] = ()
    exact_names: frozenset[str] = frozenset()  # These columns answer to no other letter case.

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: NDArray[Any]) -> Self:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, lines=self.lines[rows])

    def with_decimal(self, decimal: str | None) -> Self:
        if decimal != ",":
            return self
        columns = {
            name: dataclasses.replace(column, options=column.options.replace(decimal=decimal))
            for name, column in self.columns.items()
        }
        notes = (*self.notes, "Read numbers with a decimal comma.")
        return dataclasses.replace(self, columns=columns, notes=notes)

    def with_durations(self, formats: Mapping[str, durations.Format]) -> Self:
        """Read these columns as a training file's were, though 1:30:00 may be a time of day."""
        columns = dict(self.columns)
        for name, format in formats.items():
            if (column := self.find(name)) and column.duration_format in (None, "h:mm"):
                columns[column.name] = dataclasses.replace(column, duration_format=format)
        return dataclasses.replace(self, columns=columns)

    def drop_text(self, names: Iterable[str]) -> None:
        """Free the strings of these columns of numbers, in place. That changes `contents`."""
        for column in map(self.column, names):
            if not column.is_stray.any():  # A message will quote that.
                typed = dataclasses.replace(column, raw=pa.array(column.numbers))
                vars(typed).update(numbers=column.numbers, is_blank=np.isnan(column.numbers))
                self.columns[column.name] = typed
        release_memory()

    def contents(self) -> Iterator[Any]:
        """Yield texts and arrays that together say what every cell holds."""
        for name, column in self.columns.items():
            is_numeric = pa.types.is_floating(column.raw.type)
            yield from (name, column.numbers if is_numeric else repr(column.raw.to_pylist()))

    def find(self, name: str) -> Column | None:
        """Return the column of that name, or else the only one that differs in letter case."""
        if clean(name) in self.columns:
            return self.columns[clean(name)]
        alike = [x for x in self._names_by_fold.get(fold(name), ()) if x not in self.exact_names]
        return self.columns[alike[0]] if len(alike) == 1 else None

    def column(self, name: str, asked_by: str = "the model was trained on") -> Column:
        if (column := self.find(name)) is None:
            advice = suggest(name, self.columns)
            if re.fullmatch(r"column_\d+", name) and "column_1" not in self.columns:
                advice = "If the file has no header, set data.header_row = 0."
            raise InputError(f"{self.path} has no column {name!r}, which {asked_by}. {advice}")
        return column

    def select(self, names: Iterable[str]) -> list[Column]:
        return list(map(self.column, names))

    def others(self, names: Iterable[str]) -> list[Column]:
        chosen = {column.name for column in self.select(names)}
        return [column for name, column in self.columns.items() if name not in chosen]

    @cached_property
    def _names_by_fold(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(fold(name), []).append(name)
        return names


def release_memory() -> None:
    """Arrow's allocator and NumPy's each keep what was freed, where the other cannot use it."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()


def clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def fold(cell: str) -> str:
    return " ".join(clean(cell).casefold().split())


def show(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")


def listed(items: Iterable[str], limit: int = 8) -> str:
    first = list(items)
    rest = f" and {len(first) - limit:,} more" if len(first) > limit else ""
    return ", ".join(first[:limit]) + rest


def counted(count: int | np.integer[Any], noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
