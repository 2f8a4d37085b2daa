"""Turning text into tokens, and back."""

import abc
import copy
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax._utils.hub_library import import_transformers
from burnjax.core import InputError
from burnjax.data.datasets import check_ints

Tokens = NDArray[np.int32]

_WORD_OR_MARK = re.compile(r"\w+|\S")
# Thai, Lao, Burmese, Khmer, kana and Chinese characters, which stand without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\uff66-\uff9f\U00020000-\U0003ffff"
_WORD_OR_CHARACTER = re.compile(rf"[^\W{UNSPACED}]+|\S")
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(abc.ABC):
    """The base class of tokenizers, which map text to token ids and back.

    Attributes:
        kind: The name of the tokenizer's type in `to_json()`.
        vocab_size: Every token that `encode` returns is below this.
        unknown_token: The token for text outside the vocabulary, or None if there is no such text.
        eos_token: The token that ends a text, or None if there is none.
    """

    kind: ClassVar[str]
    vocab_size: int
    unknown_token: int | None = None
    eos_token: int | None = None

    @property
    def pad_token(self) -> int:
        """The token that pads a row. A model that sees it needs `padded_vocab_size`."""
        return self.vocab_size

    @property
    def padded_vocab_size(self) -> int:
        """The size of an embedding table that also has a row for `pad_token`."""
        return max(self.vocab_size, self.pad_token + 1)

    @abc.abstractmethod
    def encode(self, text: str) -> Tokens:
        """Return the `[steps]` int32 tokens of `text`."""

    def _encode_plain(self, text: str) -> Tokens:
        """Add no special tokens, as for a piece of a longer text."""
        return self.encode(text)

    def _encode_many(self, texts: Sequence[str]) -> list[Tokens]:
        """`_encode_plain` of each."""
        return list(map(self._encode_plain, texts))

    def encode_padded(self, texts: Sequence[str], length: int) -> Tokens:
        """Return `[len(texts), length]` tokens, each row truncated or padded with `pad_token`."""
        rows = np.full((len(texts), length), self.pad_token, np.int32)
        for row, text in zip(rows, texts, strict=True):
            tokens = self._row(text, length)
            row[: len(tokens)] = tokens
        return rows

    def _row(self, text: str, max_length: int | None = None) -> Tokens:
        return self.encode(text)[:max_length]

    def decode(self, tokens: ArrayLike) -> str:
        """Return the text of `[steps]` tokens, without the padding."""
        values = np.asarray(tokens)
        if values.ndim != 1:
            raise ValueError(f"decode got tokens of shape {values.shape}, but expected (steps,).")
        if self.pad_token != self.eos_token:  # Some pad with the token that ends a text.
            values = values[values != self.pad_token]
        if (wrong := values[(values < 0) | (values >= self.vocab_size)]).size:
            raise IndexError(
                f"decode got the token {wrong[0]}, but expected 0 to {self.vocab_size - 1}."
            )
        return self._decode(values.tolist())

    def count_unknown(self, tokens: ArrayLike) -> int:
        """Return how many of these tokens stand for something outside the vocabulary."""
        if self.unknown_token is None:
            return 0
        return int(np.count_nonzero(np.asarray(tokens) == self.unknown_token))

    def to_json(self) -> str:
        """Return all that `Tokenizer.from_json` needs."""
        return json.dumps({"kind": self.kind, **self._arguments()})

    @staticmethod
    def from_json(text: str) -> "Tokenizer":
        """Rebuild a tokenizer of any kind from its `to_json()`."""
        try:
            arguments = json.loads(text)
            return _KINDS[arguments.pop("kind")](**arguments)
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
            raise InputError(
                f"Got {text!r:.60} as a saved tokenizer, but expected what to_json() wrote: an "
                f"object whose kind is one of {', '.join(_KINDS)}."
            ) from None

    @abc.abstractmethod
    def _decode(self, tokens: list[int]) -> str: ...

    def _arguments(self) -> dict[str, Any]:
        return {}


class ByteTokenizer(Tokenizer):
    """A token for each byte of the text's UTF-8, so that no text is unknown.

    Example:
        >>> data.ByteTokenizer().encode("hé").tolist()
        [104, 195, 169]
    """

    kind = "byte"
    vocab_size = 256

    def encode(self, text: str) -> Tokens:
        """Return the `[bytes]` int32 tokens of `text`."""
        return np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.int32)

    def _decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class CharacterTokenizer(Tokenizer):
    """A token for each known character, from 1 in sorted order. Token 0 is the unknown one.

    Args:
        characters: A text, or several, whose distinct characters are the vocabulary.

    Attributes:
        characters: The vocabulary, as a sorted string.
    """

    kind = "character"
    unknown_token = 0

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set().union(*characters)))
        self.vocab_size = len(self.characters) + 1
        self._tokens = np.zeros(sys.maxunicode + 1, np.int32)
        self._tokens[_code_points(self.characters)] = np.arange(1, self.vocab_size)

    def encode(self, text: str) -> Tokens:
        """Return the `[len(text)]` int32 tokens of `text`."""
        return self._tokens[_code_points(text)]

    def _decode(self, tokens: list[int]) -> str:
        return "".join(self.characters[token - 1] if token else _UNKNOWN for token in tokens)

    def _arguments(self) -> dict[str, Any]:
        return {"characters": self.characters}


class WordTokenizer(Tokenizer):
    """A token for each known word, from 2. Token 0 is padding, and 1 is the unknown word.

    Text is lower-cased, and split into words and single punctuation marks.

    Args:
        words: The vocabulary, in the order of its tokens. `fit` builds one from texts.
        split_cjk: Whether each character is a word in Chinese, Japanese, Thai and other scripts
            without spaces. `fit` sets it if the texts have any.

    Example:
        >>> tokenizer = data.WordTokenizer.fit(["Good film.", "good cast"])
        >>> tokenizer.encode_padded(["GOOD plot"], 3).tolist()
        [[2, 1, 0]]
    """

    kind = "word"
    unknown_token = 1
    pad_token = 0

    def __init__(self, words: Sequence[str], split_cjk: bool = False) -> None:
        self.words, self.split_cjk = tuple(words), split_cjk
        self.vocab_size = len(self.words) + 2
        self._tokens = {word: token for token, word in enumerate(self.words, 2)}

    @classmethod
    def fit(cls, texts: Iterable[str], max_vocab_size: int = 20_000, min_count: int = 1) -> Self:
        """Build a vocabulary of the most frequent words.

        Args:
            texts: The training texts.
            max_vocab_size: The maximum of `vocab_size`, padding and the unknown word included.
            min_count: Words that occur less often are left out.
        """
        check_ints("WordTokenizer.fit", 3, max_vocab_size=max_vocab_size)
        texts = [texts] if isinstance(texts, str) else texts
        counts = Counter(word for text in texts for word in _words(text, True))
        ranked = sorted((-count, word) for word, count in counts.items() if count >= min_count)
        tokenizer = cls([word for _, word in ranked[: max_vocab_size - 2]])
        tokenizer.split_cjk = bool(re.search(f"[{UNSPACED}]", "".join(counts)))
        return tokenizer

    def encode(self, text: str) -> Tokens:
        """Return the `[words]` int32 tokens of `text`."""
        return np.array([self._tokens.get(x, 1) for x in _words(text, self.split_cjk)], np.int32)

    def _decode(self, tokens: list[int]) -> str:
        return " ".join(self.words[token - 2] if token > 1 else _UNKNOWN for token in tokens)

    def _arguments(self) -> dict[str, Any]:
        return {"words": self.words} | ({"split_cjk": True} if self.split_cjk else {})


class _LibraryTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, from what its tokenizer.json holds.

    It adds no special tokens, as the runs that have stored one of this kind expect.
    """

    kind = "tokenizers"

    def __init__(self, settings: dict[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError(
                "This tokenizer needs the tokenizers package. Install burnjax[tokenizers]."
            ) from None
        if not tokenizers.__version__.startswith("0."):
            raise InputError(
                f"The tokenizers package is at {tokenizers.__version__}, but expected a version "
                "before 1. Install burnjax[tokenizers]."
            )
        try:
            model = settings["model"]
            # These would cut a corpus short, pad it, and make its tokens random.
            self._settings = settings | {"truncation": None, "padding": None}
            self._settings["model"] = model | {"dropout": None} if "dropout" in model else model
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self._settings))
            self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"The tokenizers package cannot read it ({error!r}).") from None
        name = model.get("unk_token")
        self.unknown_token = self._tokenizer.token_to_id(name) if name else model.get("unk_id")

    def encode(self, text: str) -> Tokens:
        return np.array(self._encoding(text).ids, np.int32)

    def _encoding(self, text: str) -> Any:
        return self._tokenizer.encode(_unicode(text), add_special_tokens=False)

    def _encode_many(self, texts: Sequence[str]) -> list[Tokens]:
        found = self._tokenizer.encode_batch_fast([*map(_unicode, texts)], add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in found]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _arguments(self) -> dict[str, Any]:
        return {"settings": self._settings}


class PretrainedTokenizer(_LibraryTokenizer):
    """A pretrained model's own, which adds its special tokens, such as `[CLS]`.

    Attributes:
        options: Those of transformers' tokenizer: the chat template, `eos_token` and the like.
            None in the runs of a release that did not store them.
    """

    kind = "pretrained"

    def __init__(
        self,
        settings: dict[str, Any],
        pad_token: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(settings)
        self._pad_token, self.options = pad_token, options
        if options:
            self._tokenizer.encode_special_tokens = options.get("split_special_tokens", False)
            if name := options.get("eos_token"):
                self.eos_token = self._tokenizer.token_to_id(name)

    @property
    def pad_token(self) -> int:
        return self.vocab_size if self._pad_token is None else self._pad_token

    def with_pad_token(self, pad_token: int | None) -> Self:
        changed = copy.copy(self)
        changed._pad_token = pad_token
        return changed

    def with_chat_template(self, template: str) -> Self:
        changed = copy.copy(self)
        changed.options = (self.options or {}) | {"chat_template": template}
        return changed

    def encode(self, text: str) -> Tokens:
        return self._row(text)

    def _encode_plain(self, text: str) -> Tokens:
        return super().encode(text)

    def _row(self, text: str, max_length: int | None = None) -> Tokens:
        encoding = self._encoding(text)
        if max_length is not None:  # The text is cut, and not a token that ends it.
            encoding.truncate(max(max_length - self._tokenizer.num_special_tokens_to_add(False), 1))
        return np.array(self._tokenizer.post_process(encoding).ids[:max_length], np.int32)

    def to_transformers(self) -> Any:
        """Return it as a tokenizer of transformers, with its special tokens and chat template."""
        cls = import_transformers("A chat template").PreTrainedTokenizerFast
        return cls(tokenizer_object=self._tokenizer, **self.options or {})

    def _arguments(self) -> dict[str, Any]:
        options = {} if self.options is None else {"options": self.options}
        return super()._arguments() | {"pad_token": self._pad_token} | options


_KINDS: dict[str, type[Tokenizer]] = {
    each.kind: each
    for each in (
        ByteTokenizer,
        CharacterTokenizer,
        WordTokenizer,
        _LibraryTokenizer,
        PretrainedTokenizer,
    )
}


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps undecodable bytes as surrogates.
        raise InputError(
            f"The text {text!r:.60} is not Unicode, at character {error.start + 1}. Convert its "
            "source to UTF-8."
        ) from None
    return text


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _words(text: str, split_cjk: bool) -> list[str]:
    pattern = _WORD_OR_CHARACTER if split_cjk else _WORD_OR_MARK
    return pattern.findall(unicodedata.normalize("NFC", text).lower())
