"""From the bytes of a table, gzipped or not, to lines of text."""

import gzip
from collections.abc import Generator, Iterator
from pathlib import Path

from burnjax._utils import encoding as encodings
from burnjax.core import InputError
from burnjax.data.tabular.options import FileOptions

MAX_CHARACTERS_IN_A_LINE = 2**24


def choose_encoding(path: Path, options: FileOptions) -> tuple[str, list[str]]:
    """Return the encoding, and a note if it is a fallback from UTF-8."""
    with _open(path) as file:
        start = file.read(1024)
    if declared := encodings.bom_encoding(start):
        return declared, []
    # UTF-16 and ISO 2022, with their zeros and escapes, would pass for UTF-8.
    if options.encoding and (b"\0" in start or b"\x1b" in start):
        return options.encoding, []
    if b"\0" in start[:16]:
        raise InputError(
            f"{path} starts with {start[:8]!r}, but expected text, Parquet or SQLite. If it is "
            'UTF-16 without a byte-order mark, set data.encoding = "utf-16-le" or "utf-16-be".'
        )
    detected = encodings.detect_encoding(_raw_bytes(path, options.last_row))
    fallback = options.encoding or detected
    if detected == encodings.UTF_8 or fallback is None:
        return encodings.UTF_8, []
    # Any valid UTF-8 suggests a mixed file or an Asian encoding, and reading will name the row.
    # U+FFFD does not: an earlier bad conversion leaves it in files of any encoding.
    if not options.encoding and encodings.utf8_share(_raw_bytes(path, None), ignored="\ufffd"):
        return encodings.UTF_8, []
    return fallback, [f"Read as {fallback}, because it is not UTF-8. data.encoding names another."]


def _raw_bytes(path: Path, count: int | None) -> Iterator[bytes]:
    """Yield the bytes of the first `count` lines, or of all."""
    with _open(path) as file:
        if count is None:
            yield from encodings.read_blocks(file)
            return
        with encodings.open_text(file, "latin-1", newline="") as text:  # It finds any line end.
            for _ in range(count):
                if not (line := text.readline(4 * MAX_CHARACTERS_IN_A_LINE)):
                    return
                yield line.encode("latin-1")


def read_lines(path: Path, encoding: str) -> Generator[str]:
    number = 0
    with encodings.open_text(_open(path), encoding, newline="") as text:
        try:
            while line := text.readline(MAX_CHARACTERS_IN_A_LINE + 1):
                number += 1
                if len(line) > MAX_CHARACTERS_IN_A_LINE:
                    raise InputError(
                        f"{path}: row {number} is over the limit of {MAX_CHARACTERS_IN_A_LINE:,} "
                        "characters. Expected a table, with a row on each line."
                    )
                if encodings.UNDECODABLE in line:
                    raise _undecodable(path, number, encoding)
                yield line
        except UnicodeError:  # "utf-16" refuses a file without a byte-order mark outright.
            raise _undecodable(path, number + 1, encoding) from None


def _undecodable(path: Path, row: int, encoding: str) -> InputError:
    return InputError(
        f"{path}: row {row} is not {encoding.removesuffix('-sig')} text. Save the file as UTF-8, "
        'or set data.encoding, as in "cp1252" or "shift_jis".'
    )


def _open(path: Path) -> encodings.BinaryFile:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if is_gzip else path.open("rb")
