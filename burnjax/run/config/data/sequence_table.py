"""What the tables share whose targets are sequences: text pairs, tagged words, and speech."""

import abc
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from burnjax import data
from burnjax._utils.encoding import Encoding
from burnjax.core import InputError
from burnjax.data._internal import (
    VERSION,
    Column,
    FileOptions,
    Table,
    duplicates_note,
    equal_groups,
    from_rows,
    grouped_split,
    listed,
    read_table,
)
from burnjax.run.config.data.base import DataRequirements, DataSection, PreparedData, Unlabelled
from burnjax.run.config.types import IsPath
from burnjax.run.examples import Example, width_for
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import digest
from burnjax.run.tasks import task_of

_FILE_KEYS = FileOptions.model_fields
# How the names in a prediction start.
_RESERVED = ("input", "row", "prediction", "truncated")


class SequenceTable(DataSection):
    # The keys that name the columns of inputs and of targets, each with its usual names.
    _usual_names: ClassVar[Mapping[str, Sequence[str]]]
    _task: ClassVar[str]
    _example_model: ClassVar[str]

    path: str = Field(kw_only=True, description="The file.")
    valid_path: Annotated[str | None, IsPath()] = Field(
        default=None, description="A file of validation rows."
    )
    test_path: Annotated[str | None, IsPath()] = Field(
        default=None, description="A file of test rows."
    )
    keep: tuple[str, ...] = Field(default=(), description="Columns that `predict` prints too.")
    encoding: Encoding | None = _FILE_KEYS["encoding"]  # type: ignore[assignment]
    delimiter: str | None = _FILE_KEYS["delimiter"]  # type: ignore[assignment]
    quotes: bool = _FILE_KEYS["quotes"]  # type: ignore[assignment]
    header_row: NonNegativeInt | None = _FILE_KEYS["header_row"]  # type: ignore[assignment]
    last_row: PositiveInt | None = _FILE_KEYS["last_row"]  # type: ignore[assignment]
    table: str | None = _FILE_KEYS["table"]  # type: ignore[assignment]
    sheet: str | None = _FILE_KEYS["sheet"]  # type: ignore[assignment]

    @abc.abstractmethod
    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        """Return all but the `target_shape`, which the longest training target decides."""

    @abc.abstractmethod
    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Example]: ...

    def _duplicates(self, examples: Sequence[Example]) -> Any:
        """Number the examples, with one number for equal inputs, or return None."""
        return equal_groups(x.input_ids.tobytes() for x in examples)

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        if requirements.pretrained is None or requirements.tokenizer is None:
            raise InputError(
                "This kind of data fine-tunes a pretrained model, with its own tokenizer. Set "
                f'model.pretrained to one such as "{self._example_model}".'
            )
        paths = {"train": self.path, "valid": self.valid_path, "test": self.test_path}
        tables = {split: self._table(Path(x)) for split, x in paths.items() if x is not None}
        for name in self.keep:
            tables["train"].column(name, "data.keep names")
        if (preprocessing := requirements.stored) is None or preprocessing.task != self._task:
            preprocessing = self._preprocessing([*tables.values()], requirements)
        splits = {split: self._labelled(x, preprocessing) for split, x in tables.items()}
        notes = [note for table in tables.values() for note in table.notes]
        contents = [*_contents(x for examples in splits.values() for x in examples)]
        if "valid" not in splits:
            whole, groups = splits["train"], self._duplicates(splits["train"])
            strata = np.zeros(len(whole), int)
            parts = grouped_split(strata, groups, self.valid_fraction, requirements.seed)
            splits["train"], splits["valid"] = ([whole[at] for at in rows] for rows in parts)
            notes += duplicates_note(groups)
        splits = {split: splits[split] for split in paths if splits.get(split)}
        longest = max(len(example.labels) for example in splits["train"])
        preprocessing, files = preprocessing.replace(target_shape=(longest,)), tables.values()
        return PreparedData(splits, preprocessing, [x.path for x in files], notes, digest(contents))

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        """Batch by width and not by length, so that the rows of one width stay shuffled."""
        task: Any = task_of(preprocessing)
        widths = [width_for(len(example.input_ids)) for example in dataset]
        return data.DataLoader(
            dataset,
            batch_size,
            shuffle=seed is not None,
            seed=seed or 0,
            batcher=task.collate,
            lengths=widths if len(set(widths)) > 1 else None,
            workers=self.workers,
        )

    def read_labelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> tuple[Any, Sequence[str]]:
        table = self._table(path, given)
        return self._labelled(table, preprocessing), table.notes

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        table = self._table(path, given)
        return self._unlabelled(table, preprocessing, {"input": [str(path)] * len(table)})

    def read_rows(self, rows: Any, preprocessing: Preprocessing) -> Unlabelled:
        name = self._names(next(iter(self._usual_names)))[0]
        if isinstance(rows, list) and not any(isinstance(row, Mapping) for row in rows):
            rows = {name: rows}
        return self._unlabelled(from_rows(rows, [name], FileOptions(), VERSION), preprocessing, {})

    def _unlabelled(
        self, table: Table, preprocessing: Preprocessing, origins: dict[str, Any]
    ) -> Unlabelled:
        inputs = self._column(table, next(iter(self._usual_names)))
        columns = [table.column(name, "data.keep names") for name in self.keep]
        kept = {
            "input_" * x.name.startswith(_RESERVED) + x.name: x.raw.to_pylist() for x in columns
        }
        examples = self._examples(inputs, None, preprocessing)
        return Unlabelled(examples, origins | {"row": table.lines.tolist()}, table.notes, kept)

    def _labelled(self, table: Table, preprocessing: Preprocessing) -> list[Example]:
        inputs, targets = (self._column(table, key) for key in self._usual_names)
        return self._examples(inputs, targets, preprocessing)

    def _table(self, path: Path, given: Collection[str] | None = None) -> Table:
        """A new file takes from the training file only its encoding, and the keys `given`."""
        keys = _FILE_KEYS if given is None else _FILE_KEYS.keys() & {*given, "encoding"}
        options = FileOptions.from_dict({key: x for key, x in self if key in keys})
        return read_table(path, options, [x for key in self._usual_names for x in self._names(key)])

    def _names(self, key: str) -> Sequence[str]:
        return [name] if (name := getattr(self, key)) else self._usual_names[key]

    def _column(self, table: Table, key: str) -> Column:
        if name := getattr(self, key):
            found = [table.column(name, f"data.{key} names")]
        else:
            found = list(filter(None, map(table.find, self._usual_names[key])))
        if len(found) != 1:
            raise InputError(
                f"{table.path} has the columns {listed(table.columns)}, but expected exactly one "
                f"of {', '.join(self._usual_names[key])}. Name the right one in data.{key}."
            )
        return found[0].with_missing(())  # "NA" and "null" are text here.


def texts_in(column: Column) -> list[str]:
    if column.is_opaque:
        raise InputError(
            f"{column.path}: the column {column.name!r} holds lists, objects or bytes, but "
            "expected a text in each row."
        )
    column.refuse(column.is_blank, "but expected a text. Fill it in, or delete the row.")
    return list(column.text.to_pylist())


def tokenizer_facts(tokenizer: Any) -> dict[str, Any]:
    return {
        "vocab_size": tokenizer.padded_vocab_size,
        "pad_token": tokenizer.pad_token,
        "tokenizer": json.loads(tokenizer.to_json()),
    }


def _contents(examples: Iterable[Example]) -> Iterable[Any]:
    for each in examples:
        yield from (each.audio or each.input_ids, each.labels, each.target)
