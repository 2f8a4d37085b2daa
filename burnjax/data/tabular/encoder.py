"""All that a prediction needs to know of the training table."""

import dataclasses
import json
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from burnjax.core import Config, InputError
from burnjax.data.tabular.dataset import Features, TableDataset
from burnjax.data.tabular.features import MAX_CATEGORIES, Categorical, Numeric
from burnjax.data.tabular.in_memory import table_of
from burnjax.data.tabular.numbers import find_decimal
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.table import Column, Table, counted, listed, show
from burnjax.data.tabular.targets import Classes, RegressionTarget, with_targets_only
from burnjax.data.tabular.totals import refuse_totals


class Encoder(Config):
    """Turns a table into a dataset: numeric features, missing indicators, then one-hot ones."""

    target: Classes | RegressionTarget = Field(description="The column to predict.")
    file: FileOptions = Field(
        description="How the training file was read, with its delimiter and decimal mark."
    )
    numeric: tuple[Numeric, ...] = Field(default=(), description="The numeric input columns.")
    categorical: tuple[Categorical, ...] = Field(
        default=(), description="The categorical input columns."
    )
    text: str | None = Field(default=None, description="The column that a text model reads.")
    unnamed_columns: int = Field(
        default=0, ge=0, description="The number of columns, if the training file had no header."
    )
    version: Literal[1] = Field(default=1, description="The version of this stored format.")

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if bool(self.width) == (self.text is not None):
            raise ValueError("expected either features or a text column.")
        return self

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"Invalid Encoder: it is not JSON ({error}).") from None
        return cls.from_dict(values)

    @property
    def width(self) -> int:
        """The number of features, which is 0 for text."""
        numbers = sum(1 + feature.marks_blanks for feature in self.numeric)
        return numbers + sum(len(feature.categories) for feature in self.categorical)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names, or None for regression."""
        return self.target.classes if isinstance(self.target, Classes) else None

    def read(
        self, path: str | PathLike[str], with_targets: bool, options: FileOptions | None = None
    ) -> tuple[TableDataset, list[str]]:
        """Encode a new file, and return notes on it. `options` that are set overrule the guesses.

        Without targets there is an item for each row. With them, rows that lack one are dropped.
        """
        given = options.model_dump(exclude_unset=True) if options else {}
        table = self._read_table(path, FileOptions.from_dict({**self._carried_over(), **given}))
        notes = list(table.notes)
        measured = [feature.name for feature in self.numeric]
        if with_targets:
            name = table.column(self.target.name, "holds the targets to score against").name
            table, dropped = with_targets_only(table, name)
            notes += dropped
            measured += [] if self.classes else [name]
        # The training file's mark settles 1,234 only in a file that was saved the same way.
        default = self.file.decimal if table.delimiter in (self.file.delimiter or "", "") else None
        columns = [_needed(table, name) for name in measured]
        decimal = given.get("decimal") or find_decimal(table, columns, default) or "."
        if decimal == ",":
            notes.append("Read numbers with a decimal comma.")
        if with_targets and given.get("last_row") is None:
            refuse_totals(table, decimal)
        dataset, remarks = self.encode(table, decimal, with_targets)
        return dataset, notes + remarks

    def encode_rows(self, rows: Any) -> tuple[TableDataset, list[str]]:
        """Encode a DataFrame, dicts or texts. A number in a string has the training file's mark."""
        table = table_of(rows, self._input_names, self.file)
        table = dataclasses.replace(table, exact_names=frozenset(self._input_names))
        dataset, notes = self.encode(table, self.file.decimal or ".", with_targets=False)
        return dataset, [*table.notes, *notes]

    @property
    def _input_names(self) -> list[str]:
        features = [x.name for x in self.numeric] + [x.name for x in self.categorical]
        return features if self.text is None else [self.text]

    def encode(
        self, table: Table, decimal: str, with_targets: bool
    ) -> tuple[TableDataset, list[str]]:
        notes: list[str] = []
        targets = None
        if with_targets:
            targets = self.target.encode(table, _needed(table, self.target.name), decimal)
        if self.text is None:
            inputs = self._features(table, decimal, notes)
            return TableDataset(inputs, targets, table.lines, np.arange(len(table))), notes
        column = _needed(table, self.text)
        if column.counts[0]:
            notes.append(f"Read {counted(column.counts[0], 'blank')} in {self.text!r} as no text.")
        texts = column.values.astype(object)[column.codes]
        return TableDataset(texts, targets, table.lines, np.arange(len(table))), notes

    def _features(self, table: Table, decimal: str, notes: list[str]) -> Features:
        numbers = np.empty((len(table), len(self.numeric)), np.float32)
        for index, numeric in enumerate(self.numeric):
            numbers[:, index] = numeric.encode(table, _needed(table, numeric.name), decimal)
        is_blank = np.isnan(numbers)
        numbers[is_blank] = 0
        filled = zip(self.numeric, is_blank.sum(0), strict=True)
        if counts := [f"{count:,} in {show(each.name)}" for each, count in filled if count]:
            notes.append(f"Filled blanks with the training mean: {listed(counts)}.")

        marked = [index for index, numeric in enumerate(self.numeric) if numeric.marks_blanks]
        ones = np.empty((len(table), len(marked) + len(self.categorical)), np.int32)
        start = len(self.numeric) + len(marked)
        ones[:, : len(marked)] = np.where(is_blank[:, marked], range(len(self.numeric), start), -1)
        for index, feature in enumerate(self.categorical, len(marked)):
            column = _needed(table, feature.name)
            indices = feature.encode(column)
            ones[:, index] = np.where(indices < 0, -1, start + indices)
            start += len(feature.categories)
            notes += _category_notes(feature, column, column.take(indices < 0))
        return Features(numbers, ones, self.width)

    def _carried_over(self) -> dict[str, object]:
        """A new file may be saved in another way, so most options are found again."""
        keys = ["missing", "table", "quotes", "encoding"]
        if self.unnamed_columns:
            keys += ["header_row", "delimiter"]
        elif self.file.delimiter not in (None, *"\t;|,"):
            keys += ["delimiter"]
        return {key: getattr(self.file, key) for key in keys}

    def _read_table(self, path: str | PathLike[str], options: FileOptions) -> Table:
        names = [*self._input_names, self.target.name]
        table = read_table(path, options, names)
        if self.unnamed_columns not in (0, len(table.columns)):
            table = self._with_target_left_out(table)
        # A column that has its own exact name must not also stand in for "X" as "x".
        return dataclasses.replace(table, exact_names=frozenset(names))

    def _with_target_left_out(self, table: Table) -> Table:
        """Columns without names go by position, so those after the target have moved."""
        names = [f"column_{index + 1}" for index in range(self.unnamed_columns)]
        names = [name for name in names if name != self.target.name]
        if len(table.columns) != len(names):
            raise InputError(
                f"{table.path} has {counted(len(table.columns), 'column')}, but expected the "
                f"{self.unnamed_columns} of the training file, with or without the target."
            )
        moved = zip(names, table.columns.values(), strict=True)
        columns = {name: dataclasses.replace(column, name=name) for name, column in moved}
        return dataclasses.replace(table, columns=columns)


def _needed(table: Table, name: str) -> Column:
    return table.column(name, "the model was trained on")


def _category_notes(feature: Categorical, column: Column, unknown: Column) -> list[str]:
    notes = []
    if column.counts[0] and "" in feature.categories:
        notes.append(f"Read {counted(column.counts[0], 'blank')} in {column.name!r} as a category.")
    if len(unknown.codes):
        cells = unknown.values[unknown.counts > 0].tolist()
        is_capped = len(feature.categories) == MAX_CATEGORIES
        why = f"not among the {MAX_CATEGORIES:,} commonest" if is_capped else "unseen"
        notes.append(
            f"In {column.name!r}, {counted(len(unknown.codes), 'row')} got no category, being "
            f"{why} in the training rows: {listed(map(show, cells), 5)}."
        )
    return notes
