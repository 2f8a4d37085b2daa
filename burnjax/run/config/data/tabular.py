"""Tables: as features, as a column of text, or as a list of images."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from burnjax import data
from burnjax.core import InputError
from burnjax.data._internal import (
    TOKENIZER_NAMES,
    Classes,
    Encoded,
    Encoder,
    FileOptions,
    Labels,
    PreparedTable,
    PretrainedTokenizer,
    RegressionTargets,
    TableOptions,
    find_text,
    make_tokenizer,
    prepare_table,
)
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import digest
from burnjax.run.texts import bucketed, texts_of

_TEXTS_MEASURED = 10_000
# How the names in a prediction start.
_RESERVED = ("input", "row", "prediction", "probabilit", "truncated")


class TableSection(TableOptions, DataSection):
    path: str = Field(kw_only=True, description="The file.")
    valid_path: Annotated[str | None, IsPath()] = Field(
        default=None, description="A file of validation rows."
    )
    test_path: Annotated[str | None, IsPath()] = Field(
        default=None, description="A file of test rows."
    )
    keep: tuple[str, ...] = Field(
        default=(), description="Columns that `predict` prints too, besides the identifiers."
    )

    @property
    def _held_out(self) -> dict[str, str | None]:
        return {"valid": self.valid_path, "test": self.test_path}

    def _prepare_table(
        self, requirements: DataRequirements, find: Any, find_duplicates: Any = None
    ) -> PreparedTable:
        stored = requirements.stored and requirements.stored.table
        table = prepare_table(
            self.path,
            self,
            requirements.seed,
            held_out=self._held_out,
            find_text=find,
            find_duplicates=find_duplicates,
            plain_split=requirements.plain_split,
            encoder=stored if stored and (stored.text is None) == (find is None) else None,
        )
        for name in self.keep:
            table.tables[0].column(name, "data.keep names")
        return table

    def _prepared(self, table: PreparedTable, facts: dict[str, Any]) -> PreparedData:
        facts = {"table": table.encoder, **_task_facts(table.encoder), **facts}
        files = [each.path for each in table.tables]
        return PreparedData(table.splits, Preprocessing.from_dict(facts), files, table.notes)

    def _read(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str], labels: bool
    ) -> Encoded:
        options = {key: getattr(self, key) for key in given if key in FileOptions.model_fields}
        return _encoder(preprocessing).read(path, labels, FileOptions.from_dict(options))

    def _items(self, found: Encoded, preprocessing: Preprocessing) -> tuple[Any, Sequence[str]]:
        if preprocessing.tokenizer is None:
            return found.dataset, found.notes
        tokenizer = preprocessing.text_tokenizer
        return found.dataset, found.notes + _lost_text(
            tokenizer, _sample(tokenizer, [found.dataset])
        )

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        return self._items(self._read(path, preprocessing, given, labels=True), preprocessing)

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        found = self._read(path, preprocessing, given, labels=False)
        return self._unlabelled(found, preprocessing, {"input": [str(path)] * len(found.table)})

    def read_rows(self, rows: Any, preprocessing: Preprocessing) -> Unlabelled:
        return self._unlabelled(_encoder(preprocessing).encode_rows(rows), preprocessing, {})

    def _unlabelled(
        self, found: Encoded, preprocessing: Preprocessing, origins: dict[str, Any]
    ) -> Unlabelled:
        columns = [found.table.find(name) for name in _encoder(preprocessing).identifiers]
        columns += [found.table.column(name, "data.keep names") for name in self.keep]
        kept = {
            "input_" * x.name.startswith(_RESERVED) + x.name: x.raw.to_pylist()
            for x in filter(None, columns)
        }
        dataset, notes = self._items(found, preprocessing)
        return Unlabelled(dataset, origins | {"row": found.table.lines.tolist()}, notes, kept)


class Csv(TableSection):
    """A table in CSV, Excel, JSON Lines, Parquet or SQLite. What is not set is
    [inferred](tables.md)."""

    tokenizer: Annotated[str, IsPath((*TOKENIZER_NAMES, PretrainedTokenizer.kind))] = Field(
        default="word",
        description="For a text column: `word`, `byte`, `character`, or the path of a "
        "`tokenizer.json`. If it is not set and most words are too rare to learn, it is `byte`. "
        "With `model.pretrained` it is `pretrained`: the model's own.",
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        if requirements.images:
            raise InputError(
                'This model takes images. If the table lists them, set data.kind = "image_table". '
                'For its numbers and categories, set model.kind = "mlp".'
            )
        table = self._prepare_table(requirements, find_text if requirements.tokens else None)
        width = {"input_shape": (table.encoder.width,)}
        facts = self._text_facts(table, requirements) if requirements.tokens else width
        # A database's newest rows may lie in a log beside its file.
        are_typed = any(each.delimiter is None for each in table.tables)
        rows = digest(x for each in table.tables for x in each.contents()) if are_typed else None
        return dataclasses.replace(self._prepared(table, facts), items_digest=rows)

    def _text_facts(self, table: PreparedTable, requirements: DataRequirements) -> dict[str, Any]:
        is_chosen = (
            "tokenizer" in self.model_fields_set and self.tokenizer != PretrainedTokenizer.kind
        )
        if requirements.tokenizer and is_chosen:
            raise InputError("model.pretrained needs its own tokenizer. Leave out data.tokenizer.")
        if requirements.stored and requirements.stored.tokenizer:
            tokenizer = requirements.stored.text_tokenizer
        else:
            training = texts_of(table.splits["train"])
            tokenizer = requirements.tokenizer or make_tokenizer(self.tokenizer, training)
            if not (is_chosen or requirements.tokenizer) and _lost_text(
                tokenizer, _sample(tokenizer, table.splits.values())
            ):
                tokenizer = make_tokenizer("byte", training)
                table.notes.append("Most words are too rare to learn, so the tokens are bytes.")
        some = _sample(tokenizer, table.splits.values())
        table.notes.append(f"{tokenizer.vocab_size:,} kinds of token.")
        table.notes.extend(_lost_text(tokenizer, some))
        return {
            "input_shape": (1,),  # Until `with_text_limit` has asked the model.
            "vocab_size": tokenizer.padded_vocab_size,
            "pad_token": tokenizer.pad_token,
            "tokenizer": json.loads(tokenizer.to_json()),
        }

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        loader = super().loader(dataset, preprocessing, batch_size, seed)
        return bucketed(loader, preprocessing) if preprocessing.variable_length else loader

    def resolved(self, preprocessing: Preprocessing) -> Self:
        kind = (preprocessing.tokenizer or {}).get("kind")
        is_found = kind == "byte" and "tokenizer" not in self.model_fields_set
        is_the_models = kind == PretrainedTokenizer.kind and self.tokenizer in TOKENIZER_NAMES
        return self.replace(tokenizer=kind) if is_found or is_the_models else self


def _encoder(preprocessing: Preprocessing) -> Encoder:
    if preprocessing.table is None:
        raise InputError("This run was not trained on a table, but data.kind names one.")
    return preprocessing.table


def _task_facts(encoder: Encoder) -> dict[str, Any]:
    if isinstance(target := encoder.target, Classes | Labels):
        task = "multilabel" if isinstance(target, Labels) else "classification"
        return {"task": task, "classes": target.classes}
    if not isinstance(target, RegressionTargets):
        return {"task": "regression", "target_mean": target.mean, "target_std": target.std}
    return {
        "task": "regression",
        "target_shape": (len(target.parts),),
        **{f"target_{key}": [getattr(x, key) for x in target.parts] for key in ("mean", "std")},
        "target_names": [part.name for part in target.parts],
    }


def _sample(tokenizer: data.Tokenizer, datasets: Collection[data.TableDataset]) -> list[Any]:
    """Return the tokens of some of the texts."""
    every = sorted(itertools.chain(*map(texts_of, datasets)))
    return list(map(tokenizer._encode_plain, every[:: -(-len(every) // _TEXTS_MEASURED)]))


def _lost_text(tokenizer: data.Tokenizer, sample: list[Any]) -> list[str]:
    """A text that is one unknown token counts as much as a long one that is half unknown."""
    rows = [tokens for tokens in sample if len(tokens)]
    share = sum(tokenizer.count_unknown(tokens) / len(tokens) for tokens in rows) / (len(rows) or 1)
    return [
        f"Most of the text is lost: {share:.0%} of its tokens are outside the vocabulary. Train "
        'with data.tokenizer = "byte", or on more text of this kind.'
    ] * (share > 0.5)
