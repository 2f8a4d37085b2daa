"""Reading a table from a file of any format, which its first bytes tell."""

import dataclasses
import gzip
import io
import math
import re
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from burnjax._utils.encoding import SET_THE_KEY, checked_encoding
from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.data.tabular import delimited, typed, workbook
from burnjax.data.tabular.options import VERSION, FileOptions
from burnjax.data.tabular.table import Mask, Table, fold

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FENCE = re.compile(rb"\s*(```|~~~)")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_JSON_BELOW_TEXT = re.compile(
    rb'((?:[^\n"]{0,1000}\n){1,10}?)(?:\{ ?"[^"\n]*" ?:[^\n]*\},?\r?(?:\n|$)|\[\s*\{\s*")'
)


class JsonText(NamedTuple):
    content: bytes
    notes: tuple[str, ...]


def read_table(
    path: str | PathLike[str],
    options: FileOptions,
    known_names: Collection[str] = (),
    version: int = VERSION,
) -> Table:
    """In text and in a sheet, the columns that are known to be there show the header."""
    found = read_file(Path(path), options, known_names, version)
    if not isinstance(found, JsonText):
        return found
    table = typed.read_json_lines(Path(path), found.content, options, version)
    return dataclasses.replace(table, notes=(*found.notes, *table.notes))


def read_file(
    path: Path, options: FileOptions, known_names: Collection[str], version: int
) -> Table | JsonText:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a pipe, but expected the file of a table.")
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
            return typed.read_parquet(path, options, version)
        if start == b"SQLite format 3\0":
            return typed.read_sqlite(path, options, version)
        if start.startswith(_WORKBOOKS):
            return _data_rows(workbook.read_workbook(path, options, known_names, version))
        content, notes = _read_utf8(path, options)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    is_json = _is_json(content, known_names)
    if (fence := _FENCE.match(content)) and (is_json or content[-20:].rstrip().endswith(fence[1])):
        raise InputError(
            f"{path}: line {len(fence[0].splitlines())} is a Markdown code fence, but expected a "
            "table. Delete the fences above and below the data."
        )
    if is_json:
        return JsonText(content, tuple(notes))
    table = _data_rows(delimited.read_delimited(path, content, options, known_names, version))
    return dataclasses.replace(table, notes=(*notes, *table.notes))


def _is_json(content: bytes, known_names: Collection[str]) -> bool:
    """JSON below a comment or a code fence counts too, so that the error names that line."""
    if _JSON.match(content):
        return True
    if not (match := _JSON_BELOW_TEXT.match(content)):
        return False
    above = match[1].decode(errors="replace")  # It may be the header of a column of JSON.
    return not set(map(fold, known_names)) & set(map(fold, re.split(r'[,;|\t"\r\n]', above)))


def _read_utf8(path: Path, options: FileOptions) -> tuple[bytes, list[str]]:
    """Return the text down to `last_row`, and a note if `data.encoding` was needed for it."""
    if (content := path.read_bytes()).startswith(b"\x1f\x8b"):
        with parse_errors(path, "a gzip"):
            content = gzip.decompress(content)
    named, last_row = options.encoding, options.last_row
    encoding = checked_encoding(io.BytesIO(content), path, named, SET_THE_KEY, last_row or math.inf)
    if encoding != "utf-8":
        content = content.decode(encoding, "replace").encode()  # Replaced only below `last_row`.
    if b"\0" in content[:16]:
        raise InputError(
            f"{path} starts with {content[:8]!r}, but expected a table. If it is UTF-16 without a "
            'byte-order mark, set data.encoding = "utf-16-le" or "utf-16-be".'
        )
    if last_row:
        content = b"".join(content.splitlines(keepends=True)[:last_row])
    return content, [f"Read as {named}, because it is not UTF-8."] * (encoding == named != "utf-8")


def _data_rows(table: Table) -> Table:
    """Skip blank rows, and refuse a second header. In a single column, either is a cell."""
    if len(table.columns) == 1:
        return table
    if (is_header := _rows_of(table, list(table.columns))).any():
        line = table.lines[is_header][0]
        raise InputError(f"{table.path}: row {line} repeats the header. Delete that row.")
    if (is_blank := _rows_of(table, [""] * len(table.columns))).all():
        raise InputError(f"{table.path} has no rows of data.")
    return table.take(~is_blank) if is_blank.any() else table


def _rows_of(table: Table, cells: list[str]) -> Mask:
    found = np.ones(len(table), bool)
    for column, cell in zip(table.columns.values(), cells, strict=True):
        if found.any() and not re.fullmatch(r"unnamed_\d+", cell):
            text = column.raw if column.is_text else column.raw.cast(pa.string())
            found &= np.asarray(pc.equal(text.fill_null(""), cell))
    return found
