"""From a file to the splits that a run trains on."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from burnjax.core import InputError
from burnjax.data.tabular import categories, checks, inference, targets
from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.features import Categorical, Date, Numeric
from burnjax.data.tabular.options import FileOptions, TableOptions
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.splits import split_rows
from burnjax.data.tabular.table import Column, Rows, Table, listed, show

MAX_FEATURES = 200_000

_MAX_COLUMNS_WITH_BINS = 200
_ROWS_CHECKED_FOR_LEAKAGE = 5000
_TIME = re.compile("year|quarter|month|week|day|date|time|period", re.IGNORECASE)

Kinds = dict[str, inference.ColumnKind]
FindColumn = Callable[[Table, list[Column], Kinds], Column]


class PreparedTable(NamedTuple):
    splits: dict[str, TableDataset]  # Those of train, valid and test that have rows.
    encoder: Encoder
    notes: list[str]
    tables: list[Table]  # The rows that have a target, as they were read from each file.


def prepare_table(
    path: str | PathLike[str],
    options: TableOptions,
    seed: int = 0,
    *,
    held_out: Mapping[str, str | PathLike[str] | None] = {},
    find_text: FindColumn | None = None,
    encoder: Encoder | None = None,
) -> PreparedTable:
    """Read a table, split it, and fit an encoder on the training rows unless one is given.

    `held_out` has the files of valid and test. With `find_text`, its column is the only input.
    """
    files = {split: file for split, file in held_out.items() if file is not None}
    options = options.replace(**{f"{split}_fraction": 0.0 for split in files})
    named = [*options.targets, *options.numeric, *options.categorical, *options.ignore]
    table = read_table(path, options, named)
    asked = inference.kinds_asked_for(table, options)
    if not targets.lists_labels(columns := _targets(table, options), options):
        table = targets.with_targets_only(table, columns)
    if encoder is None or [*targets.names_of(encoder.target)] != [x.name for x in columns]:
        table, encoder, splits, notes = _fit(table, options, seed, asked, find_text)
    else:
        table, notes = table.with_decimal(encoder.file.decimal), []
        strata = targets.strata(encoder.target, _targets(table, options))
        splits = split_rows(table, strata, options, seed)
    dataset, remarks, _ = encoder.encode(table, with_targets=True)
    notes = [*table.notes, *notes, *remarks[len(table.notes) :]]
    datasets = {split: dataclasses.replace(dataset, _rows=rows) for split, rows in splits.items()}
    tables = [table]
    for split, file in files.items():
        datasets[split], remarks, other = encoder.read(file, with_targets=True)
        notes += [f"{other.path.name}: {remark}" for remark in remarks]
        tables.append(other)
    datasets = {name: datasets[name] for name in ("train", "valid", "test") if name in datasets}
    return PreparedTable(datasets, encoder, notes, tables)


def _targets(table: Table, options: TableOptions) -> list[Column]:
    return list(map(table.column, options.targets))


def _fit(
    table: Table, options: TableOptions, seed: int, asked: Kinds, find_text: FindColumn | None
) -> tuple[Table, Encoder, dict[str, Rows], list[str]]:
    names = [column.name for column in _targets(table, options)]
    measured = [] if options.task == "classification" else names
    inputs = [name for name in table.columns if name not in names]
    measured += [x for x in inputs if not find_text and asked.get(x, "numeric") == "numeric"]
    decimal = options.decimal or checks.find_decimal(table, map(table.column, measured))
    table = table.with_decimal(decimal)
    if options.last_row is None:
        checks.refuse_totals(table)
    columns, others = _targets(table, options), list(map(table.column, inputs))
    classes = targets.find_classes(columns, options)
    splits = split_rows(table, targets.strata(classes, columns), options, seed)
    target = classes or targets.fit_regression(columns, splits["train"])
    notes = targets.target_notes(target, columns, is_inferred=options.task is None)
    fields: dict[str, Any] = {"identifiers": [x.name for x in others if inference.has_id_name(x)]}
    if find_text:
        fields["text"] = find_text(table, others, asked).name
        notes.append(f"The input is {fields['text']!r}. No other column is used.")
    else:
        kinds, remarks = inference.infer_kinds(others, asked)
        unused = {x.name for x in kinds["ignore"]}.intersection(fields["identifiers"])
        unused.update(x.name for x in kinds["identifier"])
        bins = options.bins if len(kinds["numeric"]) <= _MAX_COLUMNS_WITH_BINS else 0
        fields = _fit_features(kinds, splits["train"], bins)
        if not any(fields.values()):
            problem = f"{table.path} has no numeric or categorical column besides the target."
            raise InputError("\n  ".join([problem, *remarks]))
        fields["identifiers"] = [name for name in inputs if name in unused]
        notes += remarks + _leakage_notes(fields, table, target.encode(columns), options)
    file = {key: getattr(options, key) for key in FileOptions.model_fields}
    file |= {"delimiter": table.delimiter or None, "decimal": decimal}
    unnamed = len(table.columns) if options.header_row == 0 and len(table.columns) > 1 else 0
    encoder = Encoder(target, FileOptions(**file), unnamed_columns=unnamed, version=2, **fields)
    if encoder.width > MAX_FEATURES:
        raise InputError(
            f"{table.path} makes {encoder.width:,} features, but the limit is {MAX_FEATURES:,}. "
            "List the columns with the most categories in data.ignore."
        )
    return table, encoder, splits, notes


def _fit_features(
    kinds: Mapping[inference.ColumnKind, list[Column]], rows: Rows, bins: int
) -> dict[str, Any]:
    return {
        "numeric": [
            Numeric.fit(x.name, checks.only_numbers(x)[rows], bins) for x in kinds["numeric"]
        ],
        "dates": [Date.fit_column(column, rows, bins) for column in kinds["dates"]],
        "categorical": [Categorical.fit(column, rows) for column in kinds["categorical"]],
    }


def _leakage_notes(
    features: Mapping[str, Any], table: Table, answers: Any, options: TableOptions
) -> list[str]:
    rows = np.random.default_rng(0).permutation(len(table))[:_ROWS_CHECKED_FOR_LEAKAGE]
    inputs: dict[str, Any] = {
        x.name: table.column(x.name).numbers[rows] for x in features["numeric"]
    }
    for each in features["categorical"]:
        inputs[each.name] = categories.look_up(table.column(each.name).take(rows), each.categories)
    answers = answers[rows].reshape(len(rows), -1).T[: len(options.targets)]
    leaks = [
        name for name, x in inputs.items() if any(checks.predicts_alone(x, y) for y in answers)
    ]
    notes = [
        f"Possible leakage: the target follows from {listed(map(show, leaks))} alone. If that is "
        "not known when you predict, the score misleads, so list it in data.ignore."
    ] * bool(leaks)
    is_random = options.valid_fraction + options.test_fraction and not options.split_by_time
    times = [*features["dates"], *(x for x in features["numeric"] if _TIME.fullmatch(x.name))]
    for each in times if is_random else ():
        steps = np.sign(np.nan_to_num(np.diff(each.values(table.column(each.name)))))
        if abs(steps.sum()) > 0.9 * np.count_nonzero(steps):
            return [
                *notes,
                "The rows are in time order, but the split is not, so the score flatters a "
                f'forecast. To hold out the latest rows, set data.split_by_time = "{each.name}".',
            ]
    return notes
