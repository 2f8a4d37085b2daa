"""CSV, TSV and their kin."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from burnjax.core import InputError
from burnjax.data.tabular import decoding
from burnjax.data.tabular.dialect import LINES_SEARCHED, Dialect, find_dialect, split_fields
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Chunk, Table, counted, gather, rows_in_a_chunk

MAX_CHARACTERS_IN_A_FIELD = 2**20

_DASHES = re.compile(r"[-=\s\N{EN DASH}\N{EM DASH}]*")

_Row = tuple[int, list[str]]


def read_delimited(path: Path, options: FileOptions, known_names: Collection[str]) -> Table:
    encoding, notes = decoding.choose_encoding(path, options)
    limit_before = csv.field_size_limit(MAX_CHARACTERS_IN_A_FIELD)  # The limit is global.
    try:
        return _read(path, encoding, options, known_names, notes)
    finally:
        csv.field_size_limit(limit_before)


def _read(
    path: Path, encoding: str, options: FileOptions, known_names: Collection[str], notes: list[str]
) -> Table:
    with contextlib.closing(decoding.read_lines(path, encoding)) as stream:
        lines = itertools.islice(stream, options.last_row)
        first = list(itertools.islice(lines, (options.header_row or 0) + LINES_SEARCHED))
        dialect = find_dialect(path, first, options, known_names)
        if dialect.has_title:
            notes.append(f"Took row {dialect.header_row} as the header, and skipped what is above.")
        rows = _rows(path, itertools.chain(first, lines), dialect, options.quotes, notes)
        rows = _without_rule(rows, notes)
        table = gather(path, dialect.names, _chunks(rows, len(dialect.names)), options.missing)
    return dataclasses.replace(table, delimiter=dialect.delimiter, notes=tuple(notes))


def _without_rule(rows: Iterator[_Row], notes: list[str]) -> Iterator[_Row]:
    """Dashes under the header underline it, or stand for no unit. Further down they are blanks."""
    for line, cells in itertools.islice(rows, 1):
        if len(cells) > 1 and all(map(_DASHES.fullmatch, cells)):
            notes.append(f"Skipped row {line}, which holds only dashes.")
        else:
            yield line, cells
    yield from rows


def _chunks(rows: Iterator[_Row], width: int) -> Iterator[Chunk]:
    while chunk := list(itertools.islice(rows, rows_in_a_chunk(width))):
        lines, records = zip(*chunk, strict=True)
        yield lines, zip(*records, strict=True)


def _rows(
    path: Path, lines: Iterator[str], dialect: Dialect, quotes: bool, notes: list[str]
) -> Iterator[_Row]:
    above = dialect.header_row + max(dialect.header_height - 1, 0)
    reader = split_fields(itertools.islice(lines, above, None), dialect.delimiter, quotes)
    names, width = dialect.names, len(dialect.names)
    line = next_blank = above + 1
    tall: list[int] = []
    try:
        for cells in reader:
            end = above + reader.line_num
            if any(map(str.strip, cells)) or (width == 1 and cells):
                if width == 1:  # Between the cells of a single column, an empty line is a blank.
                    yield from ((number, [""]) for number in range(next_blank, line))
                    next_blank = end + 1
                if len(cells) != width:
                    cells = _without_trailing_delimiters(path, line, cells, dialect)
                if cells == names and width > 1:
                    raise InputError(f"{path}: row {line} repeats the header. Delete that row.")
                if end > line:
                    tall.append(line)
                yield line, cells
            line = end + 1
    except csv.Error as error:
        raise _unreadable(path, line, error) from None
    if tall:  # Two stray quotes make one valid field of all the rows between them.
        notes.append(
            f"Quotes join several lines in {counted(len(tall), 'row')}, first in row {tall[0]}. "
            "If quotes are plain text here, set data.quotes = false."
        )


def _without_trailing_delimiters(
    path: Path, line: int, cells: list[str], dialect: Dialect
) -> list[str]:
    width = len(dialect.names)
    # In one row alone, an extra blank is likelier to be a last cell that was pushed along.
    if len(cells) == dialect.fields > width and not any(map(str.strip, cells[width:])):
        return cells[:width]
    if len(cells) > width:
        fix = f"Name every column, and put quotes around a cell that holds {dialect.delimiter!r}"
    else:
        fix = f"The column {dialect.names[len(cells)]!r} has none. Complete the row"
    raise InputError(
        f"{path}: row {line} has {counted(len(cells), 'field')}, but expected {width}. {fix}, or "
        "set data.delimiter, data.header_row or data.last_row if the table lies otherwise."
    )


def _unreadable(path: Path, line: int, error: csv.Error) -> InputError:
    cause = "a quote that is not closed at the end of its field"
    if "limit" in str(error):
        cause = f"a field over the limit of {MAX_CHARACTERS_IN_A_FIELD:,} characters, or {cause}"
    return InputError(
        f'{path}: row {line} has {cause}. Inside quotes, write a quote as "". If quotes are '
        "plain text here, set data.quotes = false."
    )
