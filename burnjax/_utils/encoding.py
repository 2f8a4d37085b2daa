"""The encoding of a user's file, for tables, corpora and configs alike."""

import codecs
import json
import math
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import AfterValidator

from burnjax.core import InputError

SET_THE_KEY = (
    'Save it as UTF-8, or name its encoding in data.encoding, such as "cp1252" (Windows-1252, as '
    'Excel saves Western text), "cp1251" or "shift_jis".'
)

_BLOCK_BYTES = 2**20
# UTF-16's zeros and ISO 2022's escape, with which those encodings would pass for UTF-8.
_ASCII_MARKS = (b"\0", b"\x1b$")


def known_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f'{encoding!r} is unknown, but expected an encoding, such as "cp1252" or "shift_jis".'
        ) from None
    return encoding


Encoding = Annotated[str, AfterValidator(known_encoding)]


def checked_encoding(
    file: BinaryIO, path: Path, named: str | None, advice: str, last_line: float = math.inf
) -> str:
    """Return the encoding in which the file is valid, down to `last_line`.

    That is a form of Unicode, or else the one that the user has `named`. No other is guessed,
    since any bytes are valid in most legacy encodings. Unicode comes first so that a run whose
    training file needed a name does not misread a later file in UTF-8.
    """
    encodings: list[str] = [json.detect_encoding(start := file.read(1024))]
    if named and encodings == ["utf-8"]:
        is_marked = any(x in start and x in "a日".encode(named, "ignore") for x in _ASCII_MARKS)
        encodings = [named] if is_marked else ["utf-8", named]
    for encoding in encodings:
        if (line := _first_invalid_line(file, encoding)) is None or line > last_line:
            return encoding
    raise InputError(
        f"{path}: line {line:,} is not {encoding.removesuffix('-sig').upper()} text. {advice}"
    )


def _first_invalid_line(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    line = 1
    try:
        for text in codecs.iterdecode(iter(lambda: file.read(_BLOCK_BYTES), b""), encoding):
            line += _line_ends(text)
    except UnicodeDecodeError as error:
        return line + _line_ends(error.object[: error.start].decode(error.encoding, "replace"))
    except UnicodeError:  # Such as UTF-16 without its byte-order mark.
        return line
    return None


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
