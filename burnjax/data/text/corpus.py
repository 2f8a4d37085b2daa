"""Text as windows of tokens, for language models."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax._utils.encoding import known_encoding
from burnjax.core import InputError
from burnjax.data.datasets import Indices, check_index, check_ints
from burnjax.data.text.files import TextFiles
from burnjax.data.text.hub_tokenizers import TOKENIZER_NAMES, make_tokenizer
from burnjax.data.text.tokenizers import Tokenizer, Tokens

_OVERLAP_CHARACTERS = 2048
# A tokenizer.json alone does not say which of its tokens ends a text.
_END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


@dataclasses.dataclass(frozen=True, eq=False)
class TokenWindows:
    """Cuts `[count]` tokens into int32 windows of `[length + 1]`.

    Each starts on the last token of the one before, so that no token is a target twice.
    """

    tokens: NDArray[Any]
    length: int

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def __getitem__(self, index: int) -> Tokens:
        return self.batch(np.array(check_index(self, index)))

    def batch(self, indices: Indices) -> Tokens:
        """Return the `[batch, length + 1]` windows at these `[batch]` indices."""
        windows = np.lib.stride_tricks.sliding_window_view(self.tokens, self.length + 1)
        return np.array(windows[:: self.length][indices], np.int32)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A tokenized text, as `load_text` and `load_tokens` return it.

    Attributes:
        train: A dataset of int32 windows of `[length + 1]` tokens. Consecutive windows overlap by
            one token, so that each token is a target once.
        valid: The same for the held-out end of the text, if there is one.
        tokenizer: The tokenizer that made the tokens. It is None for token files that name none.
        paths: The files that were read, in order.
        notes: Messages about skipped files, legacy encodings and unknown tokens.
    """

    train: Any
    valid: Any
    tokenizer: Any
    paths: tuple[Path, ...]
    notes: tuple[str, ...]


def load_text(
    path: str | PathLike[str],
    length: int,
    *,
    tokenizer: Tokenizer | str | PathLike[str] = "byte",
    valid_fraction: float = 0.1,
    encoding: str | None = None,
) -> Corpus:
    """Read and tokenize text for a language model.

    The tokens are memory-mapped from a temporary file, so the text may exceed memory.

    Args:
        path: A text file, or a folder of them. Between two files stands the tokenizer's
            end-of-text token, or if it has none, a line's end.
        length: The context length. An item has `length + 1` tokens: the inputs, and one more for
            the last target.
        tokenizer: `"byte"`, `"character"`, a path for `load_tokenizer`, or a `Tokenizer`.
        valid_fraction: The share of the tokens to hold out, from the end. Unless it is 0, at least
            one window is held out.
        encoding: The encoding of the files that are not Unicode, such as `"cp1252"`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("verse.txt").write_text("to be or not to be, " * 10)
        >>> corpus = data.load_text("verse.txt", 4, tokenizer="character")
        >>> corpus.tokenizer.decode(corpus.train[0])
        'to be'
    """
    return read_corpus(Path(path), length, tokenizer, valid_fraction, encoding)


def read_corpus(
    path: Path,
    length: int,
    tokenizer: Tokenizer | str | PathLike[str],
    valid_fraction: float,
    encoding: str | None,
    plain_text: bool = False,
) -> Corpus:
    """With `plain_text`, the files are one text whatever they hold, as older runs have it."""
    check_ints("load_text", 1, length=length)
    check_valid_fraction(valid_fraction)

    def training_part(count: int) -> int:
        held = max(round(count * valid_fraction), length + 1) if valid_fraction else 0
        if count - held <= length:
            raise InputError(
                f"{path} is too short: it has {count:,} tokens, but training needs {length + 1:,} "
                f"for one window, after {held:,} are held out. Add text, or lower the length."
            )
        return count - held

    files = TextFiles.find(path, encoding and known_encoding(encoding))
    if not plain_text:
        files.refuse_records()
        files = files.with_duplicates_first() if valid_fraction else files
    if not isinstance(tokenizer, Tokenizer):
        # Words lose case and spacing, which a language model must be able to generate.
        names = [name for name in TOKENIZER_NAMES if name != "word"]
        tokenizer = make_tokenizer(tokenizer, _training_characters(files, training_part), names)
    dtype, count, unknown = np.min_scalar_type(tokenizer.vocab_size - 1), 0, 0
    end = None if plain_text else end_of_text(tokenizer)
    with tempfile.TemporaryFile() as file:  # The mapping outlives it.
        for chunk in _encode_files(tokenizer, files, end):
            file.write(chunk.astype(dtype).data)
            count += len(chunk)
            if tokenizer.unknown_token != end:  # GPT-2 has one token for both.
                unknown += tokenizer.count_unknown(chunk)
        cut = training_part(count)
        file.flush()
        tokens = np.memmap(file, dtype, "r")
    notes = list(files.notes)
    if unknown:
        notes.append(f"Tokens outside the vocabulary: {unknown:,} of {count:,}.")
    train, valid = TokenWindows(tokens[:cut], length), TokenWindows(tokens[cut:], length)
    return Corpus(train, valid or None, tokenizer, tuple(files.encodings), tuple(notes))


def check_valid_fraction(valid_fraction: float) -> None:
    if not 0 <= valid_fraction < 1:
        raise InputError(
            f"Got valid_fraction={valid_fraction}, but expected at least 0 and less than 1."
        )


def end_of_text(tokenizer: Tokenizer) -> int | None:
    if tokenizer.eos_token is not None:
        return tokenizer.eos_token
    for name in _END_OF_TEXT_NAMES:
        tokens = tokenizer._encode_plain(name)
        if len(tokens) == 1 and tokenizer.decode(tokens).strip() == name:
            return int(tokens[0])
    return None


def _encode_files(tokenizer: Tokenizer, files: TextFiles, end: int | None) -> Iterator[Tokens]:
    """The token `end` stands between two documents, unless the first ends with it already."""
    if end is None:
        yield from encode_chunks(tokenizer, files)
        return
    last = end
    for path in files.encodings:
        for number, tokens in enumerate(filter(len, encode_chunks(tokenizer, files.chunks(path)))):
            if number == 0 and last != end:
                yield np.array([end], np.int32)
            yield tokens
            last = tokens[-1]


def _training_characters(files: TextFiles, training_part: Callable[[int], int]) -> Iterator[str]:
    """Yield the distinct characters before the held-out part. Nothing is read until asked for."""
    first_seen: dict[str, int] = {}
    count = 0
    for chunk in files:
        first_seen |= {new: count + chunk.index(new) for new in set(chunk) - first_seen.keys()}
        count += len(chunk)
    cut = training_part(count)
    yield from (character for character, index in first_seen.items() if index < cut)


def encode_chunks(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[Tokens]:
    """Yield, in pieces, the tokens that the chunks would give as one text.

    No cut is safe for every tokenizer: some join a line's end to the next, and some mark the start
    of any text. So pieces overlap, and are joined in the middle of the overlap, once its tokens
    there prove to depend on neither side. Where they do depend on one, the piece grows instead.
    """
    text, tokens, given = "", np.empty(0, np.int32), 0
    for chunk in chunks:
        overlap = text[-_OVERLAP_CHARACTERS:]
        alone, onward = tokenizer._encode_plain(overlap), tokenizer._encode_plain(overlap + chunk)
        half = len(alone) // 2
        joint = len(tokens) - len(alone) + half
        if text == overlap:
            text, tokens = text + chunk, onward
        elif (
            half > 0
            and joint >= given
            and np.array_equal(alone, np.concatenate([onward[:half], tokens[joint:]]))
        ):
            yield tokens[given:joint]
            text, tokens, given = overlap + chunk, onward, half
        else:
            text += chunk
            tokens = tokenizer._encode_plain(text)
    yield tokens[given:]
