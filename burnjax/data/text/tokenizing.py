"""Turning texts into a file of tokens."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from burnjax._utils.files import write_atomically
from burnjax._utils.streams import in_groups
from burnjax.core import InputError
from burnjax.data.folders import note_of, walk
from burnjax.data.tabular.records import read_records
from burnjax.data.tabular.table import fold, listed
from burnjax.data.text.corpus import encode_chunks, end_of_text
from burnjax.data.text.files import TextFiles
from burnjax.data.text.token_files import metadata_path
from burnjax.data.text.tokenizers import Tokenizer, Tokens

_TABLES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv"}
_DOCUMENTS_AT_ONCE = 256


class Documents:
    """Each text file is one document, and so is each row of a table."""

    def __init__(
        self, inputs: Sequence[Path], out: Path, column: str, encoding: str | None
    ) -> None:
        skipped: list[Path] = []
        listing = (x for path in inputs for x in (walk(path, skipped) if path.is_dir() else [path]))
        written = out.resolve(), metadata_path(out).resolve()
        self.paths = list({x.resolve(): x for x in listing if x.resolve() not in written}.values())
        if missing := next((path for path in self.paths if not path.is_file()), None):
            raise InputError(f"There is no file or folder {missing}. Expected texts.")
        self._column, self._encoding = fold(column), encoding
        self.notes = note_of("Skipped as hidden or empty", skipped)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def tokens(self, tokenizer: Tokenizer, advance: Callable[[float], None]) -> Iterator[Tokens]:
        """End each document with the end-of-text token. `advance` hears of the bytes read."""
        end = end_of_text(tokenizer)
        ending = tokenizer._encode_plain("\n") if end is None else np.array([end], np.int32)
        for path in self.paths:
            read = self._rows if _TABLES & {x.lower() for x in path.suffixes[-2:]} else self._text
            for document in read(path, tokenizer, advance):
                last = None
                for last in filter(len, document):
                    yield last
                if last is not None and not np.array_equal(last[-len(ending) :], ending):
                    yield ending

    def _text(
        self, path: Path, tokenizer: Tokenizer, advance: Callable[[float], None]
    ) -> Iterator[Iterable[Tokens]]:
        files, left = TextFiles.find(path, self._encoding), path.stat().st_size
        if files.holds_documents():
            yield from self._rows(path, tokenizer, advance)
            return
        files.refuse_records()

        def chunks() -> Iterator[str]:
            nonlocal left
            for chunk in files.chunks(path):
                yield chunk
                advance(len(chunk))
                left -= len(chunk)

        yield encode_chunks(tokenizer, chunks())
        advance(left)

    def _rows(
        self, path: Path, tokenizer: Tokenizer, advance: Callable[[float], None]
    ) -> Iterator[Iterable[Tokens]]:
        rows, notes = read_records(path, {"encoding": self._encoding}, [self._column])
        self.notes += notes
        for line, row in rows.items():
            if not isinstance(text := row.get(self._column), str):
                found = f"{text!r:.60} as" if self._column in row else "no"
                raise InputError(
                    f"{path}: row {line} has {found} {self._column!r}, but expected a text. Its "
                    f"columns are {listed(row)}. Choose one with --column."
                )
        for group in in_groups(iter(rows.values()), _DOCUMENTS_AT_ONCE, False):
            yield from ([x] for x in tokenizer._encode_many([row[self._column] for row in group]))
            advance(path.stat().st_size * len(group) / len(rows))


def write_tokens(path: Path, tokens: Iterator[Tokens], tokenizer: Tokenizer) -> int:
    """Write the file, and beside it what `load_tokens` needs to know. Return the tokens' count."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    if (first := next(tokens, None)) is None:
        raise InputError("The inputs hold no text.")
    write_atomically(path, (x.astype(dtype).data for x in itertools.chain([first], tokens)))
    size, settings = path.stat().st_size, json.loads(tokenizer.to_json())
    stated = {"dtype": dtype.name, "bytes": size, "tokenizer": settings}
    write_atomically(metadata_path(path), json.dumps(stated))
    return size // dtype.itemsize
