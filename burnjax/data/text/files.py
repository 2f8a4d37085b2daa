"""Reading a text file, or a folder of them, a chunk at a time."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from burnjax._utils import encoding as encodings
from burnjax.core import InputError
from burnjax.data.folders import note_of, walk

CHUNK_CHARACTERS = 2**18

_SAVE_AGAIN = "Save it as plain UTF-8 text."


@dataclasses.dataclass(frozen=True)
class TextFiles:
    """Iterates over the files' text in chunks, as often as needed. Each file starts a new line."""

    encodings: dict[Path, str]
    notes: list[str]

    @classmethod
    def find(cls, path: Path) -> Self:
        skipped: list[Path] = []
        found: dict[Path, str] = {}
        seen = set()
        for file in walk(path, skipped) if path.is_dir() else [path]:
            # A second link to a file would put its text into both training and validation.
            if file.resolve() not in seen and (encoding := _encoding_of(file)):
                found[file] = encoding
                seen.add(file.resolve())
            else:
                skipped.append(file)
        if not found and path.is_dir():
            raise InputError(f"{path} holds no text files. Give a text file, or a folder of them.")
        if not found:
            raise InputError(
                f"{path} holds NUL bytes, so it is binary, compressed, or UTF-16 without a "
                f"byte-order mark. {_SAVE_AGAIN}"
            )
        legacy = [file for file, encoding in found.items() if encoding == encodings.WINDOWS_1252]
        notes = note_of("Skipped as hidden, binary or a second link to a file", skipped)
        return cls(found, notes + note_of("Not UTF-8, so read as Windows-1252", legacy))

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
    with _open(path) as file:
        declared = encodings.bom_encoding(file.read(4))
        allows_nul = declared in ("UTF-16", "UTF-32")
        if not allows_nul and any(b"\0" in block for block in encodings.read_blocks(file)):
            return None
        encoding = declared or encodings.detect_encoding(encodings.read_blocks(file))
        # Prose holds a little valid UTF-8 by chance. With more it is mixed, and reading says where.
        is_legacy = encoding == encodings.WINDOWS_1252
        if is_legacy and encodings.utf8_share(encodings.read_blocks(file)) >= 0.5:
            return encodings.UTF_8
        return encoding or encodings.UTF_8


def _chunks(path: Path, encoding: str) -> Iterator[str]:
    line = 1
    with _open(path) as file, encodings.open_text(file, encoding, newline=None) as text:
        while chunk := text.read(CHUNK_CHARACTERS):
            valid, undecodable, _ = chunk.partition(encodings.UNDECODABLE)
            line += valid.count("\n")
            if undecodable:
                raise InputError(
                    f"{path}: line {line:,} is not {encoding.removesuffix('-sig')} text, so the "
                    f"file is damaged, mixes encodings, or has an unsupported one. {_SAVE_AGAIN}"
                )
            yield chunk


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
