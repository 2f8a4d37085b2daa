"""All that a prediction needs to know of the training table."""

import dataclasses
import itertools
from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from burnjax.core import Config, InputError
from burnjax.data.tabular import categories, checks, targets
from burnjax.data.tabular.dataset import Features, TableDataset
from burnjax.data.tabular.durations import Format
from burnjax.data.tabular.features import MAX_CATEGORIES, Categorical, Date, Numeric
from burnjax.data.tabular.options import DEFAULT_MISSING, FileOptions
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.table import Column, Table, counted, listed, show
from burnjax.data.tabular.typed import from_rows


class Encoded(NamedTuple):
    dataset: TableDataset
    notes: list[str]
    table: Table  # The dataset's rows, as they were read.


class Encoder(Config):
    """Turns a table into a dataset: numbers, dates, missing indicators, one-hot inputs, bins."""

    target: targets.Target = Field(description="What to predict.")
    file: FileOptions = Field(
        description="How the training file was read, with its delimiter and decimal mark."
    )
    numeric: tuple[Numeric, ...] = Field(default=(), description="The numeric input columns.")
    dates: tuple[Date, ...] = Field(default=(), description="The input columns of dates.")
    categorical: tuple[Categorical, ...] = Field(default=(), description="The one-hot columns.")
    text: str | None = Field(default=None, description="The column of texts or of images' paths.")
    identifiers: tuple[str, ...] = Field(default=(), description="Columns that predictions keep.")
    unnamed_columns: int = Field(
        default=0, ge=0, description="The number of columns, if the training file had no header."
    )
    durations: tuple[tuple[str, Format], ...] = Field(
        default=(), description="The columns of durations, with their formats."
    )
    version: Literal[1, 2, 3] = Field(
        default=1,
        description="In 1, a text such as `null` is blank, and `#REF!` is a category. Before 3, "
        "time zones, durations, merged cells and a workbook's epoch are not read, a formula's "
        "placeholder is its result, and two-digit years run to 2068.",
    )

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if bool(self.width) == (self.text is not None):
            raise ValueError("expected either features or a text column.")
        return self

    @property
    def width(self) -> int:
        """The number of features, which is 0 for text."""
        numbers = sum(
            x.width + x.marks_blanks + len(x.edges[1:]) for x in (*self.numeric, *self.dates)
        )
        return numbers + sum(len(feature.categories) for feature in self.categorical)

    @property
    def encoding(self) -> str:
        """The encoding of a file that is not Unicode. Only older encoders store none."""
        return self.file.encoding or "cp1252"

    @property
    def input_names(self) -> list[str]:
        features = [x.name for each in (self.numeric, self.dates, self.categorical) for x in each]
        return features if self.text is None else [self.text]

    def read(
        self, path: str | PathLike[str], with_targets: bool, options: FileOptions | None = None
    ) -> Encoded:
        """Encode a new file. `options` that are set overrule the guesses.

        Without targets there is an item for each row. With them, rows that lack one are dropped.
        """
        given = options.model_dump(exclude_unset=True) if options else {}
        names = [*self.input_names, *targets.names_of(self.target)]
        file = FileOptions.from_dict(self._carried_over() | given)
        table = read_table(path, file, names, self.version)
        if self.unnamed_columns not in (0, len(table.columns)):
            table = self._with_targets_left_out(table)
        # A column that has its own exact name must not also stand in for "X" as "x".
        table = dataclasses.replace(table, exact_names=frozenset(names))
        table = table.with_durations(dict(self.durations))
        measured = [table.column(x.name) for x in self.numeric]
        if with_targets:
            if not (isinstance(self.target, targets.Labels) and self.target.name):
                table = targets.with_targets_only(table, self.target_columns(table), self.target)
            measured += [] if hasattr(self.target, "classes") else self.target_columns(table)
        # The training file's mark settles 1,234 only in a file that was saved the same way.
        default = self.file.decimal if table.delimiter in (self.file.delimiter or "", "") else None
        table = table.with_decimal(
            given.get("decimal") or checks.find_decimal(table, measured, default)
        )
        if (with_targets or self.version > 2) and given.get("last_row") is None:
            checks.refuse_totals(table, only_if_sure=not with_targets)
        return self.encode(table, with_targets)

    def encode_rows(self, rows: Any) -> Encoded:
        """Encode a DataFrame, dicts or texts. A number in a string has the training file's mark."""
        table = from_rows(rows, self.input_names, self.file, self.version)
        table = dataclasses.replace(table, exact_names=frozenset(self.input_names))
        return self.encode(table.with_durations(dict(self.durations)), with_targets=False)

    def encode(self, table: Table, with_targets: bool) -> Encoded:
        notes, columns = list(table.notes), self.target_columns(table) if with_targets else []
        for column in [*columns, *table.select(self.input_names)] * (self.version > 1):
            checks.refuse_errors(column)
        for column in table.select(self.input_names) * (self.version > 2):
            if column.is_opaque:
                raise InputError(
                    f"{table.path}: the column {column.name!r} holds nested values, or bytes that "
                    "are not UTF-8, but expected a number or a text in each cell."
                )
        answers = self.target.encode(columns) if with_targets else None
        inputs = self._features(table, notes) if self.text is None else self._texts(table, notes)
        dataset = TableDataset(inputs, answers, table.lines, np.arange(len(table)))
        return Encoded(dataset, notes, table)

    def target_columns(self, table: Table) -> list[Column]:
        names = targets.names_of(self.target)
        return [table.column(name, "holds the targets to score against") for name in names]

    def _texts(self, table: Table, notes: list[str]) -> Any:
        column = table.column(str(self.text))
        if self.version > 1:
            listed_missing = column.options.missing or ()
            column = column.with_missing(x for x in listed_missing if x not in DEFAULT_MISSING)
        if blanks := column.is_blank.sum():
            notes.append(f"Read {counted(blanks, 'blank')} in {self.text!r} as no text.")
        return np.asarray(column.text, object)

    def _features(self, table: Table, notes: list[str]) -> Features:
        measured = [*self.numeric, *self.dates]
        numbers = np.empty((len(table), start := sum(x.width for x in measured)), np.float32)
        ones, bins, filled, outside, place = [], [], [], [], 0
        for feature in measured:
            values = feature.values(column := table.column(feature.name))
            edges = feature.squashed(np.array(feature.edges))
            bins += [(place, *pair) for pair in itertools.pairwise(edges)]
            for x in feature.encode(column, values):
                numbers[:, place], place = np.where(np.isnan(x), 0, x), place + 1
            if (is_blank := np.isnan(values)).any():
                filled.append(f"{is_blank.sum():,} in {show(feature.name)}")
            if feature.marks_blanks:
                ones.append(np.where(is_blank, np.int32(start), -1))
                start += 1
            low, high = feature.bounds or (-np.inf, np.inf)
            if len(lines := table.lines[(values < low) | (values > high)]):
                outside.append(f"{show(feature.name)} in row {listed(map(str, lines), 3)}")
        if filled:
            notes.append(f"Filled blanks with the training mean: {listed(filled)}.")
        if outside:
            notes.append(f"Outside the training range, and so clipped to it: {listed(outside, 5)}.")
        for each in self.categorical:
            column = table.column(each.name).as_words
            indices = categories.look_up(column, each.categories, each.by_spelling)
            ones.append(np.where(indices < 0, -1, start + indices))
            start += len(each.categories)
            notes += _category_notes(each.categories, column, column.take(indices < 0))
        hot = np.array(ones, np.int32).reshape(-1, len(table)).T
        return Features(numbers, hot, np.array(bins, np.float32).reshape(-1, 3).T, self.width)

    def _carried_over(self) -> dict[str, object]:
        """A new file may be saved in another way, so most options are found again."""
        keys = ["missing", "table", "sheet", "quotes", "dayfirst"]
        keys += ["two_digit_year_max", "timezone"]
        if self.unnamed_columns:
            keys += ["header_row", "delimiter"]
        elif self.file.delimiter not in (None, *"\t;|,"):
            keys += ["delimiter"]
        return {key: getattr(self.file, key) for key in keys} | {"encoding": self.encoding}

    def _with_targets_left_out(self, table: Table) -> Table:
        """Columns without names go by position, so those after a target have moved."""
        names = [f"column_{index + 1}" for index in range(self.unnamed_columns)]
        names = [name for name in names if name not in targets.names_of(self.target)]
        if len(table.columns) != len(names):
            raise InputError(
                f"{table.path} has {counted(len(table.columns), 'column')}, but expected the "
                f"{self.unnamed_columns} of the training file, with or without the target."
            )
        moved = zip(names, table.columns.values(), strict=True)
        columns = {name: dataclasses.replace(column, name=name) for name, column in moved}
        return dataclasses.replace(table, columns=columns)


def _category_notes(known: Sequence[str], column: Column, unknown: Column) -> list[str]:
    notes = []
    if (blanks := column.is_blank.sum()) and "" in known:
        notes.append(f"Read {counted(blanks, 'blank')} in {column.name!r} as a category.")
    if len(unknown.lines):
        is_capped = len(known) == MAX_CATEGORIES
        why = f"not among the {MAX_CATEGORIES:,} commonest" if is_capped else "unseen"
        notes.append(
            f"In {column.name!r}, {counted(len(unknown.lines), 'row')} got no category, being "
            f"{why} in the training rows: {listed(map(show, unknown.counts), 5)}."
        )
    return notes
