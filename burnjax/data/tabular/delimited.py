"""CSV, TSV and their kin. Arrow parses, and this finds the rows that it would misread.

The delimiter is the one that splits the known names out of the header. `csv.Sniffer` goes by counts
alone, and so takes a decimal comma, or the bars in `Action|Drama`, for the delimiter.
"""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from burnjax.core import InputError
from burnjax.data.tabular.conversion import make_table
from burnjax.data.tabular.header import ROWS_SEARCHED, Header, Row, find_header
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Rows, Table, counted

MAX_ROW_BYTES = 2**24

_DELIMITERS = "\t;|,"  # The comma is last, because it also stands inside numbers and text.
_SPARE = "\x1f"  # For a file of one column, and for a delimiter that Arrow cannot take.
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_QUOTED = rb'"(?:[^"]++|"")*+"'
_PLAIN_QUOTES = "If quotes are plain text here, set data.quotes = false."

Bytes = bytes | memoryview  # A view spares a copy of the file.


def read_delimited(
    path: Path, content: bytes, options: FileOptions, known_names: Collection[str], version: int
) -> Table:
    limit_before = csv.field_size_limit(MAX_ROW_BYTES)  # The limit is global.
    try:
        return _read(path, content, options, known_names, version)
    finally:
        csv.field_size_limit(limit_before)


def _read(
    path: Path, content: bytes, options: FileOptions, known_names: Collection[str], version: int
) -> Table:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    lines = list(itertools.islice(text, (options.header_row or 0) + ROWS_SEARCHED))
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    above = max(bool(declared), (options.header_row or 1) - 1)
    delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
    readings = {x: list(_rows(lines[above:], above, x, options.quotes)) for x in delimiters}
    header = find_header(path, readings, options.header_row, known_names)
    above = max(above, header.last_line)
    start = len("".join(lines[:above]).encode())
    if not (body := memoryview(content)[start : len(content.rstrip(b"\r\n"))]):
        raise InputError(f"{path} has no rows of data.")
    has_quotes = options.quotes and content.find(b'"', start) >= 0
    arrays, starts = _parse(path, body, above, header, has_quotes)
    table = make_table(path, header.names, arrays, options, starts[:-1], version)
    notes = header.notes
    if len(tall := np.flatnonzero(np.diff(starts) > 1)):  # Two stray quotes make one valid field.
        if version >= 3 and all(_joins_rows(arrays, row, header) for row in tall.tolist()):
            raise InputError(
                f"{path}: a quote in row {starts[tall[0]]} is closed only in row "
                f"{starts[tall[0] + 1] - 1}, but each of these lines looks like a whole row. "
                f'Inside quotes, write a quote as "". {_PLAIN_QUOTES}'
            )
        rows = f"{counted(len(tall), 'row')}, first in row {starts[tall[0]]}"
        notes.append(f"Quotes join several lines in {rows}. {_PLAIN_QUOTES}")
    return dataclasses.replace(table, delimiter=header.delimiter, notes=tuple(notes))


def _joins_rows(columns: list[Any], row: int, header: Header) -> bool:
    """Whether each of a row's lines has a whole row's delimiters, and not those of prose."""
    cells = [column[row].as_py() for column in columns]
    lines, mark = header.delimiter.join(cells).splitlines(), header.delimiter
    if not mark or len(cells) * len(lines) < 6 or any("\n" in x and f"{mark} " in x for x in cells):
        return False
    return all(line.count(mark) == len(cells) - 1 for line in lines)


def _reader(lines: Iterable[str], delimiter: str, quotes: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)


def _rows(lines: Iterable[str], above: int, delimiter: str, quotes: bool) -> Iterator[Row]:
    reader, done = _reader(lines, delimiter, quotes), above
    with contextlib.suppress(csv.Error):  # The delimiter may be the wrong one.
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(done + 1, above + reader.line_num, cells)
            done = above + reader.line_num


def _parse(
    path: Path, body: Bytes, above: int, header: Header, quotes: bool
) -> tuple[list[Any], Rows]:
    """Return the columns, and the line on which each row starts, and then the one after them."""
    delimiter, width = header.delimiter or _SPARE, len(header.names)
    if is_wide := not delimiter.isascii():
        body, delimiter = bytes(body).replace(delimiter.encode(), _SPARE.encode()), _SPARE
    body = _checked(path, body, above, delimiter, quotes)
    fields, odd = max(header.fields, width), {}

    def set_aside(row: Any) -> str:
        cells = next(_reader([row.text], delimiter, quotes))
        odd[row.number - 1] = cells if any(map(str.strip, cells)) else [""] * width
        return "skip"

    names = list(map(str, range(fields)))
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        quote_char=quotes and '"',
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    blocks = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=MAX_ROW_BYTES, column_names=names
    )
    try:
        table = pyarrow.csv.read_csv(pa.py_buffer(body), blocks, parsing, converting)
    except pa.ArrowInvalid:  # A row must fit in a block.
        raise InputError(f"{path} has a row over the limit of {MAX_ROW_BYTES:,} bytes.") from None
    counts = np.full(len(table) + len(odd), fields)
    if odd:  # Blank rows, rows that lack the others' trailing delimiter, and faulty ones.
        counts[list(odd)] = list(map(len, odd.values()))
        rows = [dict(zip(names, cells + [""] * fields, strict=False)) for cells in odd.values()]
        table = pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)])
        table = table.take(np.argsort(np.argsort(np.isin(range(len(table)), [*odd]), stable=True)))
    is_wrong = (counts != width) & (counts != fields)
    for extra in table.columns[width:]:
        is_wrong |= np.asarray(pc.not_equal(pc.utf8_trim_whitespace(extra), ""))
    heights = np.ones(len(table), np.intp)
    if quotes:
        line_end = "\r" if re.search(b"\r", body) and not re.search(b"\r\n", body) else "\n"
        heights += sum(np.asarray(pc.count_substring(x, line_end)) for x in table.columns)
    starts = np.cumsum(np.append(above + 1, heights))
    if is_wrong.any():
        raise _uneven(path, starts[is_wrong.argmax()], counts[is_wrong.argmax()], header)
    columns = table.columns[:width]
    if is_wide:
        columns = [pc.replace_substring(x, _SPARE, header.delimiter) for x in columns]
    return columns, starts


def _checked(path: Path, body: Bytes, above: int, delimiter: str, quotes: bool) -> Bytes:
    """Drop the spaces before a field, and refuse a stray quote, which Arrow would swallow."""
    inside = b"[^%s\r\n]" % re.escape(delimiter.encode())
    if delimiter == " " or (quotes and re.search(b' "', body)):
        field = b"(%s)?" % _QUOTED if quotes else b"()"
        body = re.sub(b'(?<!%s)(?: ++|(?="))%s' % (inside, field), rb"\1", bytes(body)) + b"\n"
    valid = b'(?:[^"]++|(?<=%s)"|%s(?!%s))*+' % (inside, _QUOTED, inside)
    if quotes and (match := re.match(valid, body)) and match.end() < len(body):
        line = above + len(bytes(body[: match.end() + 1]).splitlines())
        raise InputError(
            f"{path}: row {line} has a quote that is not closed at the end of its field. Inside "
            f'quotes, write a quote as "". {_PLAIN_QUOTES}'
        )
    return body


def _uneven(path: Path, line: int, count: int, header: Header) -> InputError:
    if count > len(header.names):
        fix = f"Name every column, and put quotes around a cell that holds {header.delimiter!r}"
    else:
        fix = f"The column {header.names[count]!r} has none. Complete the row"
    return InputError(
        f"{path}: row {line} has {counted(count, 'field')}, but expected {len(header.names)}. "
        f"{fix}, or set data.delimiter, data.header_row or data.last_row to fit the table."
    )
