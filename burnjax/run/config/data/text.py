"""Text for a language model."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt

from burnjax._utils.encoding import Encoding
from burnjax.core import InputError
from burnjax.data._internal import TOKENIZER_NAMES, read_corpus
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing

_DEFAULT_LENGTH = 128


class Text(DataSection):
    """A text file, or a folder of them. Its end is held out for validation."""

    path: str = Field(kw_only=True, description="The file or folder.")
    tokenizer: Annotated[str | None, IsPath(TOKENIZER_NAMES)] = Field(
        default=None,
        description="`byte`, `character`, or the path of a `tokenizer.json`. By default, that of "
        "a pretrained model, or else `byte`.",
    )
    length: PositiveInt | None = Field(
        default=None,
        description="The tokens in a row. By default, `model.max_length` if set, or 128.",
    )
    encoding: Encoding | None = Field(
        default=None,
        description="The encoding of the files that are not Unicode, such as `cp1252`.",
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        length = self.length or requirements.max_length or _DEFAULT_LENGTH
        if requirements.tokenizer and self.tokenizer in TOKENIZER_NAMES:
            raise InputError("model.pretrained needs its own tokenizer. Leave out data.tokenizer.")
        stored = requirements.stored
        tokenizer = self.tokenizer or requirements.tokenizer or "byte"
        if stored and stored.tokenizer:  # Its files may be read otherwise today.
            tokenizer = stored.text_tokenizer
        encoding = self.encoding or (stored.encoding if stored else "utf-8")
        is_plain = stored is not None and stored.plain_text
        corpus = read_corpus(
            Path(self.path), length, tokenizer, self.valid_fraction, encoding, is_plain
        )
        preprocessing = Preprocessing(
            "language_modelling",
            input_shape=(length,),
            vocab_size=corpus.tokenizer.vocab_size,
            tokenizer=json.loads(corpus.tokenizer.to_json()),
            encoding=encoding,
        )
        splits = {"train": corpus.train, **({"valid": corpus.valid} if corpus.valid else {})}
        tokens = [each.tokens for each in splits.values()]
        count, kinds = sum(map(len, tokens)), preprocessing.vocab_size
        note = f"{count:,} tokens of {kinds:,} kinds, in rows of {length}."
        return PreparedData(splits, preprocessing, tokens, [*corpus.notes, note])

    def resolved(self, preprocessing: Preprocessing) -> Self:
        return self.replace(length=preprocessing.input_shape[0])

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        length, tokenizer = preprocessing.input_shape[0], preprocessing.text_tokenizer
        encoding = self.encoding or preprocessing.encoding
        corpus = read_corpus(path, length, tokenizer, 0, encoding, preprocessing.plain_text)
        return corpus.train, corpus.notes
