"""Files of tokens, for pretraining."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt

from burnjax import data
from burnjax.core import InputError
from burnjax.core.config import FractionBelowOne
from burnjax.data._internal import TokenDtype
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tokenizer_files import vocabulary_of

_DEFAULT_LENGTH = 1024


class Tokens(DataSection):
    """[Files of tokens](pretraining.md), which may be larger than memory."""

    path: str = Field(kw_only=True, description="A `.bin` or `.npy` file, or a folder of them.")
    dtype: TokenDtype | None = Field(
        default=None, description="That of a `.bin` file which does not state its own."
    )
    vocab_size: PositiveInt | None = Field(
        default=None, description="Every token is below this. By default, the tokenizer's."
    )
    length: PositiveInt | None = Field(
        default=None,
        description="The tokens in a row. By default, `model.max_length` if set, or 1,024.",
    )
    tokenizer: Annotated[str | None, IsPath(())] = Field(
        default=None,
        description="The `tokenizer.json` that made the tokens, or its folder, for generating "
        "text. By default, that of `burnjax tokenize` or of a pretrained model.",
    )
    valid_fraction: FractionBelowOne = Field(
        default=0.01, description="The share held out at the end, if no file is for validation."
    )
    max_valid_tokens: PositiveInt = Field(
        default=2**20, description="The most tokens to validate on."
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        length = self.length or requirements.max_length or _DEFAULT_LENGTH
        named = data.load_tokenizer(self.tokenizer) if self.tokenizer else None
        wanted = requirements.tokenizer or named
        corpus = data.load_tokens(
            self.path,
            length,
            dtype=self.dtype,
            vocab_size=self.vocab_size or (wanted.vocab_size if wanted else None),
            valid_fraction=self.valid_fraction,
            max_valid_tokens=self.max_valid_tokens,
        )
        tokenizer = self._one_of(requirements.tokenizer, named, corpus.tokenizer)
        preprocessing = Preprocessing(
            "language_modelling",
            input_shape=(length,),
            vocab_size=max(
                corpus.train.files[0].vocab_size, tokenizer.vocab_size if tokenizer else 0
            ),
            tokenizer=json.loads(tokenizer.to_json()) if tokenizer else None,
        )
        splits = {"train": corpus.train, **({"valid": corpus.valid} if corpus.valid else {})}
        sizes = [len(file) for each in splits.values() for file in each.files]
        contents = [str(sizes), *(x for each in splits.values() for x in each.samples())]
        note = f"{sum(sizes):,} tokens of {preprocessing.vocab_size:,} kinds, in rows of {length}."
        return PreparedData(splits, preprocessing, contents, [*corpus.notes, note])

    def _one_of(self, *tokenizers: data.Tokenizer | None) -> data.Tokenizer | None:
        known = [x for x in tokenizers if x is not None]
        if any(vocabulary_of(x) != vocabulary_of(known[0]) for x in known[1:]):
            raise InputError(
                f"The tokens of {self.path}, data.tokenizer and model.pretrained are not all of "
                "one vocabulary. Run burnjax tokenize with the model's tokenizer."
            )
        return known[0] if known else None

    def resolved(self, preprocessing: Preprocessing) -> Self:
        return self.replace(length=preprocessing.input_shape[0])

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        length, size = preprocessing.input_shape[0], preprocessing.vocab_size
        corpus = data.load_tokens(path, length, dtype=self.dtype, vocab_size=size, valid_fraction=0)
        self._one_of(
            preprocessing.text_tokenizer if preprocessing.tokenizer else None, corpus.tokenizer
        )
        return corpus.valid or corpus.train, corpus.notes
