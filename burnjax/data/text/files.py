"""Reading a text file, or a folder of them, a chunk at a time."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from burnjax._utils.encoding import wide_encoding
from burnjax.core import InputError
from burnjax.data.folders import note_of, walk

CHUNK_CHARACTERS = 2**18

_ESCAPED = re.compile("[\udc80-\udcff]")  # How a byte that is not UTF-8 comes out.
_SAVE_AGAIN = "Save it as plain UTF-8 text."


@dataclasses.dataclass(frozen=True)
class TextFiles:
    """Iterates over the files' text in chunks, as often as needed. Each file starts a new line."""

    encodings: dict[Path, str]
    notes: list[str]

    @classmethod
    def find(cls, path: Path) -> Self:
        skipped: list[Path] = []
        encodings: dict[Path, str] = {}
        seen = set()
        for file in walk(path, skipped) if path.is_dir() else [path]:
            # A second link to a file would put its text into both training and validation.
            if file.resolve() not in seen and (encoding := _encoding_of(file)):
                encodings[file] = encoding
                seen.add(file.resolve())
            else:
                skipped.append(file)
        if not encodings and path.is_dir():
            raise InputError(f"{path} holds no text files. Give a text file, or a folder of them.")
        if not encodings:
            raise InputError(
                f"{path} holds NUL bytes, so it is binary, compressed, or UTF-16 without a "
                f"byte-order mark. {_SAVE_AGAIN}"
            )
        legacy = [file for file, encoding in encodings.items() if encoding == "cp1252"]
        notes = note_of("Skipped as hidden, binary or a second link to a file", skipped)
        return cls(encodings, notes + note_of("Not UTF-8, so read as Windows-1252", legacy))

    def __iter__(self) -> Iterator[str]:
        chunk = "\n"
        for path, encoding in self.encodings.items():
            if not chunk.endswith("\n"):
                yield (chunk := "\n")
            for chunk in _chunks(path, encoding):
                yield chunk


def _encoding_of(path: Path) -> str | None:
    """Return the encoding, or None for a binary file."""
    if not path.is_file():
        raise InputError(f"There is no file or folder {path}. Expected text.")
    start = next(_chunks(path, "latin-1"), "")[:4].encode("latin-1")
    if encoding := wide_encoding(start):
        return encoding
    valid = invalid = 0  # What lies beyond ASCII: characters of UTF-8, and bytes that are not.
    lines_before_invalid = 0
    for chunk in _chunks(path, "utf-8", errors="surrogateescape"):
        if "\0" in chunk:
            return None
        decodable = chunk.encode(errors="ignore").decode()
        if not invalid:
            clean = chunk if len(decodable) == len(chunk) else _ESCAPED.split(chunk, 1)[0]
            lines_before_invalid += clean.count("\n")
        valid += len(decodable) - len(chunk.encode("ascii", "ignore"))
        invalid += len(chunk) - len(decodable)
    if 0 < invalid <= valid:
        raise InputError(
            f"{path} is mostly UTF-8, but line {lines_before_invalid + 1:,} is not, so it is "
            f"damaged or mixes encodings. {_SAVE_AGAIN}"
        )
    return "cp1252" if invalid else "utf-8-sig"


def _chunks(path: Path, encoding: str, errors: str = "strict") -> Iterator[str]:
    try:
        with path.open(encoding=encoding, errors=errors) as file:
            while chunk := file.read(CHUNK_CHARACTERS):
                yield chunk
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(
            f"{path} is damaged, or is not in UTF-8, UTF-16 or Windows-1252. {_SAVE_AGAIN}"
        ) from None
