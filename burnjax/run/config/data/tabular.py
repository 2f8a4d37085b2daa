"""Tables, as features or as a column of text."""

import itertools
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from burnjax.core import InputError
from burnjax.core.config import FractionBelowOne
from burnjax.data._internal import (
    TOKENIZER_NAMES,
    FileOptions,
    PretrainedTokenizer,
    RegressionTarget,
    TableOptions,
    make_tokenizer,
    prepare_table,
)
from burnjax.run import tasks
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import digest

_MAX_TEXT_LENGTH, _SHARE_OF_TEXTS_WHOLE, _TEXTS_MEASURED = 256, 0.95, 10_000


class Csv(TableOptions, DataSection):
    """A table in CSV, TSV, Parquet or SQLite. What is not set is [inferred](tables.md)."""

    path: str = Field(kw_only=True, description="The file.")
    test_fraction: FractionBelowOne = Field(
        default=0.0, description="The share held out as a test set."
    )
    tokenizer: Annotated[str, IsPath((*TOKENIZER_NAMES, PretrainedTokenizer.kind))] = Field(
        default="word",
        description="For a text column: `word`, `byte`, `character`, or the path of a "
        "`tokenizer.json`. With `model.pretrained` it is `pretrained`: the model's own.",
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        fractions = {"valid_fraction": self.valid_fraction, "test_fraction": self.test_fraction}
        wants_text = requirements.tokens
        table = prepare_table(
            self.path, self, wants_text=wants_text, seed=requirements.seed, **fractions
        )
        encoder, notes = table.encoder, list(table.notes)
        facts: dict[str, Any] = {"table": encoder, "input_shape": (encoder.width,)}
        if isinstance(target := encoder.target, RegressionTarget):
            facts |= {
                "task": tasks.REGRESSION,
                "target_mean": target.mean,
                "target_std": target.std,
            }
        else:
            facts |= {"task": tasks.CLASSIFICATION, "classes": target.classes}
        if wants_text:
            texts = {name: x.batch(np.arange(len(x)))[0] for name, x in table.splits.items()}
            facts |= self._text_facts(texts, requirements, notes)
        # A database's newest rows may lie in a log beside its file.
        rows = digest(table.table.contents()) if table.table.delimiter is None else None
        preprocessing = Preprocessing.from_dict(facts)
        return PreparedData(table.splits, preprocessing, [Path(self.path)], notes, rows)

    def _text_facts(
        self, texts: dict[str, Any], requirements: DataRequirements, notes: list[str]
    ) -> dict[str, Any]:
        is_chosen = (
            "tokenizer" in self.model_fields_set and self.tokenizer != PretrainedTokenizer.kind
        )
        if requirements.tokenizer and is_chosen:
            raise InputError("model.pretrained needs its own tokenizer. Leave out data.tokenizer.")
        tokenizer = requirements.tokenizer or make_tokenizer(self.tokenizer, texts["train"])
        # From all the rows, so that the seed does not change the model's size.
        every = sorted(itertools.chain(*texts.values()))
        some = every[:: -(-len(every) // _TEXTS_MEASURED)]
        lengths = np.array([len(tokenizer._row(text)) for text in some])
        usual = max(int(np.quantile(lengths, _SHARE_OF_TEXTS_WHOLE, method="higher")), 1)
        length = requirements.max_length or min(usual + -usual % 8, _MAX_TEXT_LENGTH)
        notes.append(
            f"{tokenizer.vocab_size:,} kinds of token. Texts are cut to model.max_length, "
            f"{length} tokens, which {np.mean(lengths > length):.1%} of them exceed."
        )
        return {
            "input_shape": (length,),
            "vocab_size": tokenizer.padded_vocab_size,
            "pad_token": tokenizer.pad_token,
            "tokenizer": json.loads(tokenizer.to_json()),
        }

    def resolved(self, preprocessing: Preprocessing) -> Self:
        is_pretrained = (preprocessing.tokenizer or {}).get("kind") == PretrainedTokenizer.kind
        return self.replace(tokenizer=PretrainedTokenizer.kind) if is_pretrained else self

    def _read(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str], labels: bool
    ) -> Any:
        options = {key: getattr(self, key) for key in given if key in FileOptions.model_fields}
        encoder: Any = preprocessing.table
        return encoder.read(path, labels, FileOptions.from_dict(options))

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        dataset, notes = self._read(path, preprocessing, given, labels=True)
        return dataset, notes

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        dataset, notes = self._read(path, preprocessing, given, labels=False)
        origins = {"input": [str(path)] * len(dataset), "row": dataset.lines.tolist()}
        return Unlabelled(dataset, origins, notes)
