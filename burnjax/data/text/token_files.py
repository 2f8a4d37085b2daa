"""Files of tokens, which may be larger than memory, as windows for a language model."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.data.datasets import check_index, check_ints
from burnjax.data.folders import note_of, walk
from burnjax.data.text.corpus import Corpus, check_valid_fraction
from burnjax.data.text.tokenizers import Tokenizer, Tokens

TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
_DTYPES = get_args(TokenDtype)

_SUFFIXES = (".bin", ".npy")
# llm.c's files begin with 256 integers, of which the first says what follows.
_LLM_C_DTYPES, _LLM_C_HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
_SAMPLES, _SAMPLE_TOKENS = 256, 1024


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """The tokens of a file from `start` to `end`."""

    path: Path
    dtype: np.dtype[Any]
    header_bytes: int
    start: int
    end: int
    vocab_size: int

    def __len__(self) -> int:
        return self.end - self.start

    def read(self, first: int, count: int) -> Tokens:
        """Unlike a memory map, this keeps neither pages nor an open file."""
        at, size = self.start + first, self.dtype.itemsize
        with parse_errors(self.path, "a file of tokens"):
            tokens = np.fromfile(self.path, self.dtype, count, offset=self.header_bytes + at * size)
            if len(tokens) < count:
                raise EOFError
        if (wrong := np.flatnonzero((tokens < 0) | (tokens >= self.vocab_size))).size:
            offset = at + int(wrong[0])
            raise InputError(
                f"{self.path} has the token {tokens[wrong[0]]} at offset {offset} (byte "
                f"{self.header_bytes + offset * size}), but expected 0 to {self.vocab_size - 1}. "
                f"Check its vocab_size, and that its dtype is {self.dtype.name}."
            )
        return tokens.astype(np.int32)

    def samples(self, count: int) -> Iterator[Tokens]:
        size = min(len(self), _SAMPLE_TOKENS)
        for first in np.unique(np.linspace(0, len(self) - size, count, dtype=np.int64)).tolist():
            yield self.read(first, size)


@dataclasses.dataclass(frozen=True, eq=False)
class TokenFiles:
    """Int32 windows of `[length + 1]` tokens. None spans two files."""

    files: Sequence[TokenFile]
    length: int

    @functools.cached_property
    def _firsts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(max(len(x) - 1, 0) // self.length for x in self.files)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Tokens:
        index = check_index(self, index)
        number = int(np.searchsorted(self._firsts, index, "right")) - 1
        first = (index - int(self._firsts[number])) * self.length
        return self.files[number].read(first, self.length + 1)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.files))

    def samples(self) -> Iterator[Tokens]:
        """Yield runs of tokens from all over each file, which stand for it in a fingerprint."""
        for file in self.files:
            yield from file.samples(max(_SAMPLES // len(self.files), 2))

    def with_end_apart(self, count: int) -> tuple[Self, Self]:
        """Return all but the last `count` tokens, and those."""
        before, after = list(self.files), list[TokenFile]()
        while before and count:
            last = before.pop()
            cut = max(last.end - count, last.start)
            after.insert(0, dataclasses.replace(last, start=cut))
            before += [dataclasses.replace(last, end=cut)] * (cut > last.start)
            count -= last.end - cut
        return type(self)(before, self.length), type(self)(after, self.length)


def load_tokens(
    path: str | PathLike[str],
    length: int,
    *,
    dtype: str | None = None,
    vocab_size: int | None = None,
    valid_fraction: float = 0.01,
    max_valid_tokens: int = 2**20,
) -> Corpus:
    """Open files of tokens for pretraining, in time and memory that do not depend on their size.

    A `DataLoader` shuffles all their windows without listing them, and starts at any batch at once.
    A token outside the vocabulary raises when it is read, and is named by its file and offset.

    Args:
        path: A `.bin` or `.npy` file, or a folder of them. There, a file with `val`, `valid` or
            `validation` in its name is for validation, and one with `test` is left out.
        length: The context length. An item has `length + 1` tokens, as in `load_text`.
        dtype: That of a bare `.bin` file, such as `"uint16"`. Those of `burnjax tokenize` and of
            llm.c state their own.
        vocab_size: Every token must be below this. The files of `burnjax tokenize` state their own.
        valid_fraction: Without a file for validation, the share of the tokens to hold out, from
            the end. Unless it is 0, at least one window is held out.
        max_valid_tokens: The most tokens to validate on.

    Example:
        >>> np.arange(100, dtype=np.uint16).tofile("tokens.bin")
        >>> data.load_tokens("tokens.bin", 4, dtype="uint16", vocab_size=100).train[1].tolist()
        [4, 5, 6, 7, 8]
    """
    check_ints("load_tokens", 1, length=length, max_valid_tokens=max_valid_tokens)
    if dtype not in (None, *_DTYPES):
        raise InputError(f"Got dtype={dtype!r}, but expected one of {', '.join(_DTYPES)}.")
    check_valid_fraction(valid_fraction)
    by_split, skipped = _files_by_split(Path(path))
    paths = [*by_split["train"], *by_split["valid"]]
    tokenizer, dtypes = _stated_beside(paths)
    if (vocab_size := vocab_size or (tokenizer.vocab_size if tokenizer else None)) is None:
        raise InputError(f"{path} does not say how many kinds of token it has. Set vocab_size.")
    check_ints("load_tokens", 1, vocab_size=vocab_size)
    train, valid = (
        TokenFiles([_opened(x, dtypes.get(x), dtype, vocab_size) for x in by_split[split]], length)
        for split in ("train", "valid")
    )
    limit, total = max(max_valid_tokens, length + 1), train.token_count
    if valid.files:
        valid = valid.with_end_apart(limit)[1]
    elif valid_fraction:
        train, valid = train.with_end_apart(
            min(max(round(total * valid_fraction), length + 1), limit)
        )
    if not len(train):
        raise InputError(
            f"{path} is too short: it has {total:,} tokens, but one window needs {length + 1:,} in "
            f"one file, after {total - train.token_count:,} are held out. Lower the length."
        )
    notes = note_of("Skipped as hidden, for testing, or no file of tokens", skipped)
    notes += note_of("For validation", by_split["valid"])
    return Corpus(train, valid or None, tokenizer, tuple(paths), tuple(notes))


def metadata_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _files_by_split(path: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    found, skipped, seen = {"train": list[Path](), "valid": list[Path]()}, list[Path](), set()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. `burnjax tokenize` makes one.")
    for file in walk(path, skipped) if path.is_dir() else [path]:
        words = set(re.findall("[a-z]+", str(file.relative_to(path)).lower()))
        if file.suffix.lower() in _SUFFIXES and "test" not in words and file.resolve() not in seen:
            found["valid" if words & {"val", "valid", "validation"} else "train"].append(file)
            seen.add(file.resolve())
        elif not file.name.endswith(".bin.json"):
            skipped.append(file)
    if not found["train"]:
        raise InputError(
            f"Got {path}, but expected a .bin or .npy file of tokens to train on, or a folder with "
            "some. `burnjax tokenize` makes them from texts."
        )
    return found, skipped


def _stated_beside(paths: Sequence[Path]) -> tuple[Tokenizer | None, dict[Path, str]]:
    """Return the tokenizer and the dtypes that `burnjax tokenize` wrote down."""
    tokenizer, dtypes = None, dict[Path, str]()
    for path in filter(lambda x: metadata_path(x).exists(), paths):
        with parse_errors(metadata_path(path), "what burnjax tokenize writes"):
            stated = json.loads(metadata_path(path).read_bytes())
            if dtypes and tokenizer != stated["tokenizer"]:
                raise InputError(f"{path} and {min(dtypes)} were made by different tokenizers.")
            tokenizer, dtypes[path] = stated["tokenizer"], np.dtype(stated["dtype"]).name
            if (size := path.stat().st_size) != stated["bytes"]:
                raise InputError(
                    f"{path} has {size:,} bytes, but was written with {stated['bytes']:,}. Copy it "
                    "again, or run burnjax tokenize again."
                )
    return tokenizer and Tokenizer.from_json(json.dumps(tokenizer)), dtypes


def _opened(path: Path, stated: str | None, given: str | None, vocab_size: int) -> TokenFile:
    with parse_errors(path, "a file of tokens"), path.open("rb") as file:
        start, header_bytes = file.read(8), 0
        if start.startswith(b"\x93NUMPY"):
            array = np.load(path, mmap_mode="r")
            if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                raise InputError(f"{path} holds {array.dtype}, but expected integers in C order.")
            return TokenFile(path, array.dtype, array.offset, 0, array.size, vocab_size)
        if not stated and (stated := _LLM_C_DTYPES.get(int.from_bytes(start[:4], "little"))):
            header_bytes = _LLM_C_HEADER_BYTES
        size = path.stat().st_size - header_bytes
    if (name := stated or given) is None:
        raise InputError(f"{path} does not say its dtype. Set dtype, which is often 'uint16'.")
    dtype = np.dtype(name).newbyteorder("<")
    if size < 0 or size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes of tokens, which is no whole number of {name}."
        )
    opened = TokenFile(path, dtype, header_bytes, 0, size // dtype.itemsize, vocab_size)
    # Read with too narrow a dtype, a token's high bytes would pass for tokens.
    first = next(opened.samples(1))
    if not stated and len(first) > 99 and first[1::2].max() < min(8, int(first[::2].max()) // 8):
        raise InputError(f"As {name}, every second token of {path} is near 0. Set a wider dtype.")
    return opened
