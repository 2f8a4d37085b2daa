"""From the bytes of a file, gzipped or not, to lines of text."""

import codecs
import gzip
import io
import re
from collections.abc import Generator
from pathlib import Path

from burnjax._utils.encoding import wide_encoding
from burnjax.core import InputError

MAX_CHARACTERS_IN_A_LINE = 2**24

_VALID_BEYOND_ASCII = re.compile("[^\0-\x7f\ufffd]")


def declared_encoding(path: Path, option: str | None) -> str | None:
    """Return the encoding that a byte-order mark gives, or None if UTF-8 is worth trying."""
    with _open(path) as file:
        start = file.read(1024)
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if encoding := wide_encoding(start):
        return encoding
    if option is None and b"\0" in start[:16]:
        raise InputError(
            f"{path} starts with {start[:8]!r}, but expected text, Parquet or SQLite. If it is "
            'UTF-16 without a byte-order mark, set data.encoding = "utf-16-le" or "utf-16-be".'
        )
    # UTF-16 and ISO 2022, with their zeros and escapes, would pass for UTF-8.
    return option if b"\0" in start or b"\x1b" in start else None


def read_lines(path: Path, encoding: str, errors: str = "strict") -> Generator[str]:
    with io.TextIOWrapper(_open(path), encoding, errors, newline="") as text:
        number = 0
        while line := text.readline(MAX_CHARACTERS_IN_A_LINE + 1):
            number += 1
            if len(line) > MAX_CHARACTERS_IN_A_LINE:
                raise InputError(
                    f"{path}: row {number} is over the limit of {MAX_CHARACTERS_IN_A_LINE:,} "
                    "characters. Expected a table, with a row on each line."
                )
            yield line


def holds_some_utf8(path: Path) -> bool:
    """Windows-1252 is hardly ever valid UTF-8 by chance, unlike damaged UTF-8 or Asian text."""
    return any(map(_VALID_BEYOND_ASCII.search, read_lines(path, "utf-8", "replace")))


def undecodable(path: Path, encoding: str) -> InputError:
    where = "it"
    try:
        lines = enumerate(read_lines(path, encoding, "replace"), 1)
        where = next((f"row {number}" for number, line in lines if "\ufffd" in line), where)
    except UnicodeError:  # "utf-16" refuses a file without a mark even so.
        where = "row 1"
    return InputError(
        f"{path}: {where} is not {encoding} text. Save the file as UTF-8, or set data.encoding, "
        'as in "cp1252" or "shift_jis".'
    )


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if is_gzip else path.open("rb")
