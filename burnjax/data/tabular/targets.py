"""The columns to predict: their task, and their values as a model sees them."""

import dataclasses
import json
import re
import statistics
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from burnjax.core import Config, InputError
from burnjax.data.standardization import column_mean_and_std
from burnjax.data.tabular import categories
from burnjax.data.tabular.checks import only_numbers, refuse_errors
from burnjax.data.tabular.features import Scale
from burnjax.data.tabular.inference import (
    SMALL_CARDINALITY,
    are_codes,
    are_typos,
    is_mostly_distinct,
)
from burnjax.data.tabular.numbers import is_number
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.table import Column, Numbers, Rows, Table, counted, listed, show
from burnjax.data.task_inference import MAX_CLASSES, is_label_column

MAX_LABELS = 10_000

_QUANTILES = 10


class Classes(Config):
    """Class `i` is `classes[i]`, spelled as in the training file."""

    name: str = Field(description="The column.")
    classes: tuple[str, ...] = Field(min_length=2, description="The class names.")
    by_spelling: bool = Field(default=False, description="Whether 3.1 and 3.10 may differ.")

    def encode(self, columns: Sequence[Column]) -> NDArray[np.int32]:
        column, known = columns[0].as_words, map(show, self.classes)
        indices = categories.look_up(column, self.classes, self.by_spelling)
        advice = "Correct or delete the row."
        column.refuse(indices < 0, f"but the model's classes are {listed(known)}. {advice}")
        return indices


class Labels(Config):
    """Any number of labels a row: those that one column lists, or else a column for each."""

    name: str | None = Field(description="The column that lists them.")
    classes: tuple[str, ...] = Field(min_length=1, description="The labels.")
    separator: str | None = Field(description="What stands between them in a cell.")

    def encode(self, columns: Sequence[Column]) -> NDArray[np.uint8]:
        if self.name is None:
            return np.stack(list(map(_zeros_and_ones, columns)), 1)
        indices = {label: index for index, label in enumerate(self.classes)}
        rows = _listed_labels(_with_words(columns[0], self.classes), self.separator)
        is_unknown = np.array([not row <= indices.keys() for row in rows])
        columns[0].refuse(is_unknown, f"but the labels are {listed(map(show, self.classes))}.")
        matrix = np.zeros((len(rows), len(indices)), np.uint8)
        for ones, row in zip(matrix, rows, strict=True):
            ones[[indices[label] for label in row]] = 1
        return matrix


class RegressionTarget(Scale):
    """A model predicts `(value - mean) / std`."""

    def encode(self, columns: Sequence[Column]) -> NDArray[np.float32]:
        return self.standardize(columns[0], _numbers(columns[0]))


class RegressionTargets(Config):
    parts: tuple[RegressionTarget, ...] = Field(min_length=2, description="One for each column.")

    def encode(self, columns: Sequence[Column]) -> NDArray[np.float32]:
        return np.stack([x.encode([c]) for x, c in zip(self.parts, columns, strict=True)], 1)


Target = Classes | Labels | RegressionTarget | RegressionTargets


def names_of(target: Target) -> Sequence[str]:
    if isinstance(target, RegressionTargets):
        return [part.name for part in target.parts]
    return target.classes if isinstance(target, Labels) and not target.name else [str(target.name)]


def lists_labels(columns: Sequence[Column], options: TableOptions) -> bool:
    is_asked = options.label_separator is not None or options.task == "multilabel"
    return len(columns) == 1 and (is_asked or pa.types.is_nested(columns[0].raw.type))


def with_targets_only(table: Table, columns: Sequence[Column], target: Target | None) -> Table:
    """Drop the rows that lack a target. `target` is None if it is still to be found."""
    if len(columns) == 1:
        words = getattr(target, "classes", ()) if target else _marker_classes(table, columns[0])
        columns = [_with_words(columns[0], words)]
    is_blank = np.any([column.is_blank for column in columns], 0)
    if is_blank.all():
        names = " or ".join(repr(column.name) for column in columns)
        raise InputError(f"{table.path}: the target {names} is blank in every row.")
    if not is_blank.any():
        return table
    rows, lines = counted(is_blank.sum(), "row"), listed(map(str, table.lines[is_blank]))
    note = f"Dropped {rows} whose target is blank or in data.missing: {lines}."
    return dataclasses.replace(table.take(~is_blank), notes=(*table.notes, note))


def _with_words(column: Column, words: Collection[str]) -> Column:
    """Return the column in which those markers that are among `words` are no blanks."""
    markers = categories.markers_in(column)
    if not any(x in words for x in markers):
        return column
    is_missing = column.as_words.map(lambda cell: cell in markers and cell not in words, bool)
    return dataclasses.replace(column, raw=pc.if_else(is_missing, None, column.raw)).as_words


def _marker_classes(table: Table, column: Column) -> Collection[str]:
    """Among numbers `NA` is a blank. Among words, how common it is and the other columns tell."""
    if not (markers := categories.markers_in(column)):
        return ()
    are_values = [is_number(x) or x.lower() in ("true", "false") for x in column.sample]
    if all(are_values) or sum(are_values) > max(SMALL_CARDINALITY, len(are_values) / 2):
        return ()
    others = {x: count for x, count in column.counts.items() if x}
    is_yes_or_no = all(categories.truth(x) is not None for x in others)
    least = statistics.median(others.values()) / 4
    as_blanks = categories.markers_among_numbers(table.others([column.name]))
    words = [x for x, count in markers.items() if count > 1]  # One row cannot be learned.
    like_classes = {x for x in words if markers[x] >= least and not is_yes_or_no}
    # Like a class and like the file's blanks, or like neither.
    _refuse_markers(column, [x for x in words if (x in like_classes) == (x in as_blanks)])
    return like_classes


def _refuse_markers(column: Column, markers: Sequence[str]) -> None:
    if markers:
        column.as_words.refuse(
            column.as_words.map(markers.__contains__, bool),
            f"which may be a class or a missing value. Set data.missing = {json.dumps(markers)} "
            "if it is missing, or data.missing = [] if it is a class.",
        )


def find_classes(columns: Sequence[Column], options: TableOptions) -> Classes | Labels | None:
    """Return None for regression."""
    column, task = columns[0], options.task
    for each in columns:
        refuse_errors(each)
    if lists_labels(columns, options):
        separator = options.label_separator
        labels = categories.in_order(sorted(set().union(*_listed_labels(column, separator))))
        _refuse_markers(column, [x for x in categories.markers_in(column) if x not in labels])
        return Labels(column.name, _counted(column, labels, MAX_LABELS), separator)
    column = column.as_words
    for each in (x.as_words for x in columns):
        if len(set(map(categories.identity, each.sample))) == 1 and not categories.holds_codes(
            each
        ):
            raise InputError(
                f"{each.path}: the target {each.name!r} is {show(each.sample[0])} in every row, "
                "so there is nothing to learn. Check data.target and data.missing."
            )
    if len(columns) > 1:
        are_truths = all(categories.truth(x) is not None for c in columns for x in c.sample)
        is_multilabel = are_truths if task is None else task != "regression"
        return Labels(None, tuple(c.name for c in columns), None) if is_multilabel else None
    if task == "regression" or not (task or _is_classification(column)):
        return None
    classes = categories.in_order(list(categories.tally(column, categories.holds_codes(column))))
    return Classes(column.name, _counted(column, classes, MAX_CLASSES), by_spelling=True)


def fit_regression(columns: Sequence[Column], rows: Rows) -> RegressionTarget | RegressionTargets:
    parts = [RegressionTarget(c.name, *column_mean_and_std(_numbers(c)[rows])) for c in columns]
    return parts[0] if len(parts) == 1 else RegressionTargets(tuple(parts))


def strata(target: Target | None, columns: Sequence[Column]) -> NDArray[Any]:
    """Return each row's class, its rarest label, or the decile of its first number."""
    if isinstance(target, Classes):
        return target.encode(columns)
    if isinstance(target, Labels):
        matrix = target.encode(columns)
        return np.asarray(matrix[:, np.argsort(matrix.sum(0), stable=True)].argmax(1))
    numbers = _numbers(columns[0])
    # Each stratum keeps a row for training, so it needs several rows.
    edges = np.linspace(0, 1, min(_QUANTILES, len(numbers) // 5), endpoint=False)[1:]
    return np.searchsorted(np.quantile(numbers, edges), numbers)


def target_notes(target: Target, columns: Sequence[Column], is_inferred: bool) -> list[str]:
    overrule = " data.task overrules this." * is_inferred
    names = listed(map(show, names_of(target)))
    if not isinstance(target, Classes):
        task = "Multilabel classification" if isinstance(target, Labels) else "Regression"
        return [f"{task} of {names}.{overrule}"]
    column, notes = columns[0].as_words, [f"Classification of {names}.{overrule}"]
    counts = categories.tally(column, categories.holds_codes(column))
    if markers := listed(map(show, categories.markers_in(columns[0]))):
        notes.append(f"These are classes, unless data.missing lists them: {markers}.")
    if alone := [show(name) for name in target.classes if counts[name] == 1]:
        notes.append(f"These classes have a single row, and may be typos: {listed(alone)}.")
    if lists := [x for x in counts if x not in (y := re.split(" ?[,;|] ?", x)) and y[0] in counts]:
        notes.append(
            f"{show(lists[0])} is one class. For several labels, set data.label_separator."
        )
    return notes + categories.spelling_notes(column)


def _counted(column: Column, names: tuple[str, ...], limit: int) -> tuple[str, ...]:
    if not 2 <= len(names) <= limit:
        raise InputError(
            f"{column.path}: the target {column.name!r} has {len(names):,} classes, but the limit "
            f"is {limit:,}, and the least is 2. Check data.target and data.task."
        )
    return names


def _numbers(column: Column) -> Numbers:
    return only_numbers(column, np.isnan(column.numbers))


def _zeros_and_ones(column: Column) -> NDArray[np.uint8]:
    truths = column.map(categories.truth, np.float32)
    advice = "Several targets are all numbers, or all labels."
    column.refuse(np.isnan(truths), f"but expected 0 or 1, yes or no, or true or false. {advice}")
    return truths.astype(np.uint8)


def _listed_labels(column: Column, separator: str | None) -> list[set[str]]:
    if pa.types.is_nested(column.raw.type):
        lists = column.raw.to_pylist()
    elif separator is None:
        raise InputError(f'To split {column.name!r} into labels, set data.label_separator = ";".')
    else:
        lists = [cell.split(separator) for cell in column.text.to_pylist()]
    return [{str(label).strip() for label in labels or ()} - {""} for labels in lists]


def _is_classification(column: Column) -> bool:
    if not (odd := np.isnan(column.numbers)).any():
        return are_codes(column) or is_label_column(np.unique(column.numbers), len(odd))
    if are_typos(column, odd):
        only_numbers(column, odd, 'If these are classes, set data.task = "classification".')
    if column.distinct > SMALL_CARDINALITY and is_mostly_distinct(column):
        raise InputError(
            f"{column.path}: the target has {column.distinct:,} values in {len(odd):,} rows, too "
            f"many for classes, and {column.first(odd)}, which is no number. Check data.target, "
            'or set data.task = "classification", or for several labels data.label_separator.'
        )
    return True
