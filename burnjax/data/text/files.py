"""Reading a text file, or a folder of them, a chunk at a time."""

import codecs
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from burnjax._utils.encoding import SET_THE_KEY, checked_encoding
from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.data.folders import note_of, walk

CHUNK_CHARACTERS = 2**18

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclasses.dataclass(frozen=True)
class TextFiles:
    """Iterates over the files' text in chunks, as often as needed. Each file starts a new line."""

    encodings: dict[Path, str]
    notes: list[str]

    @classmethod
    def find(cls, path: Path, named: str | None = None) -> Self:
        skipped: list[Path] = []
        found: dict[Path, str] = {}
        seen = set()
        for file in walk(path, skipped) if path.is_dir() else [path]:
            # A second link to a file would put its text into both training and validation.
            if file.resolve() not in seen and (encoding := _encoding_of(file, named)):
                found[file] = encoding
                seen.add(file.resolve())
            else:
                skipped.append(file)
        if not found and path.is_dir():
            raise InputError(f"{path} holds no text files. Give a text file, or a folder of them.")
        if not found:
            raise InputError(
                f"{path} holds NUL bytes, so it is binary, compressed, or UTF-16 without a "
                "byte-order mark. Save it as plain UTF-8 text."
            )
        legacy = [file for file, encoding in found.items() if encoding == named != "utf-8"]
        notes = note_of("Skipped as hidden, binary or a second link to a file", skipped)
        return cls(found, notes + note_of(f"Not UTF-8, so read as {named}", legacy))

    def __iter__(self) -> Iterator[str]:
        last = "\n"
        for path, encoding in self.encodings.items():
            if not last.endswith("\n"):
                yield (last := "\n")
            with parse_errors(path, "text"), path.open(encoding=encoding) as file:
                while chunk := file.read(CHUNK_CHARACTERS):
                    yield (last := chunk)


def _encoding_of(path: Path, named: str | None) -> str | None:
    """Return the encoding, or None for a binary file."""
    if not path.is_file():
        raise InputError(f"There is no file or folder {path}. Expected text.")
    with parse_errors(path, "text"), path.open("rb") as file:
        blocks = iter(lambda: file.read(CHUNK_CHARACTERS), b"")
        if not file.peek().startswith(_WIDE_MARKS) and any(b"\0" in block for block in blocks):
            return None
        file.seek(0)
        return checked_encoding(file, path, named, SET_THE_KEY)
