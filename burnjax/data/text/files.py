"""Reading a text file, or a folder of them, a chunk at a time."""

import codecs
import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from burnjax._utils.encoding import SET_THE_KEY, checked_encoding
from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.data.duplicates import file_groups
from burnjax.data.folders import note_of, walk

CHUNK_CHARACTERS = 2**18

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_OPENING = re.compile(r"^[\s\[]*+(?=\{)", re.MULTILINE)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_MAX_CHUNKS_OF_A_RECORD = 16
_TURNS_KEYS = ("messages", "conversations", "conversation")
_CHAT_KEYS = [
    *({"prompt", key} for key in ("completion", "response")),
    *({"instruction", key} for key in ("output", "response")),
    {"chosen", "rejected"},
    {"role", "content"},
]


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

    def with_duplicates_first(self) -> Self:
        """The end of the text is held out, and should hold no copy of a training document."""
        paths = list(self.encodings)
        if (groups := file_groups(paths)) is None:
            return self
        is_single = np.bincount(groups)[groups] == 1
        order = np.lexsort((np.where(is_single, 0, groups), is_single))
        encodings = {paths[at]: self.encodings[paths[at]] for at in order}
        return dataclasses.replace(self, encodings=encodings)

    def refuse_records(self) -> None:
        """A language model would learn their braces and escapes, and not their texts."""
        for path in self.encodings:
            if _is_chat(record := self._first_record(path)):
                raise InputError(
                    f"{path} holds chats in JSON, which as plain text would be learned with their "
                    'braces and escapes. Set data.kind = "chat", or "preferences".'
                )
            if isinstance(record.get("text"), str):
                raise InputError(
                    f"{path} holds documents in JSON, which as plain text would be learned with "
                    "their braces and escapes. Run `burnjax tokenize` on it, and set data.kind = "
                    '"tokens".'
                )

    def holds_documents(self) -> bool:
        return any(isinstance(self._first_record(x).get("text"), str) for x in self.encodings)

    def _first_record(self, path: Path) -> dict[str, Any]:
        with contextlib.closing(self.chunks(path)) as chunks:
            return _first_record(chunks, path.suffix.lower() in _JSON_SUFFIXES)

    def chunks(self, path: Path) -> Generator[str]:
        with parse_errors(path, "text"), path.open(encoding=self.encodings[path]) as file:
            while chunk := file.read(CHUNK_CHARACTERS):
                yield chunk

    def __iter__(self) -> Iterator[str]:
        last = "\n"
        for path in self.encodings:
            if not last.endswith("\n"):
                yield (last := "\n")
            for chunk in self.chunks(path):
                yield (last := chunk)


def _is_chat(record: dict[str, Any]) -> bool:
    lists = (x for key in _TURNS_KEYS if isinstance(x := record.get(key), list))
    has_turns = any(isinstance(turn, dict) for turns in lists for turn in turns)
    return has_turns or any(keys <= record.keys() for keys in _CHAT_KEYS)


def _first_record(chunks: Iterator[str], is_named_json: bool) -> dict[str, Any]:
    """Return the object with which JSON Lines or a JSON array begin, or else an empty one.

    A comment or a code fence may come first only in a file named as JSON, since prose may quote it.
    """
    start = next(chunks, "")
    if not (opening := _OPENING.search(start, 0, 1024) if is_named_json else _OPENING.match(start)):
        return {}
    text = "".join([start, *itertools.islice(chunks, _MAX_CHUNKS_OF_A_RECORD)])
    try:
        return dict(json.JSONDecoder().raw_decode(text, opening.end())[0])
    except (ValueError, RecursionError):
        return {}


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
