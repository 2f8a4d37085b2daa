"""From a file to the splits that a run trains on."""

import dataclasses
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.datasets import stratified_split
from burnjax.data.standardization import column_mean_and_std
from burnjax.data.tabular import categories, inference, targets
from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.features import Categorical, Numeric
from burnjax.data.tabular.numbers import find_decimal
from burnjax.data.tabular.options import FileOptions, TableOptions
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.table import Column, Table, listed, show
from burnjax.data.tabular.totals import refuse_totals

MAX_FEATURES = 200_000

_QUANTILES = 10

_Splits = dict[str, NDArray[np.intp]]


@dataclasses.dataclass(frozen=True)
class PreparedTable:
    splits: dict[str, TableDataset]  # Those of train, valid and test that have rows.
    encoder: Encoder
    notes: list[str]
    table: Table  # The rows that have a target, as they were read.


def prepare_table(
    path: str | PathLike[str],
    options: TableOptions,
    *,
    wants_text: bool = False,
    valid_fraction: float = 0.1,
    test_fraction: float = 0.0,
    seed: int = 0,
) -> PreparedTable:
    """Read a table, infer its columns, split it, and fit an encoder on the training rows.

    Both fractions are of the whole table. `notes` tell what was inferred, dropped and filled.
    """
    if valid_fraction + test_fraction >= 1:
        raise InputError(
            f"data.valid_fraction is {valid_fraction} and data.test_fraction is {test_fraction}, "
            "which leaves nothing to train on. Expected a sum below 1."
        )
    named = [options.target, *options.numeric, *options.categorical, *options.ignore]
    table = read_table(path, options, named)
    asked = inference.kinds_asked_for(table, options)
    name = table.column(options.target, "data.target names").name
    table, dropped = targets.with_targets_only(table, name)
    column = table.columns[name]
    others = [each for each in table.columns.values() if each is not column]
    notes = [*table.notes, *dropped]

    measured = [] if options.task == "classification" else [column]
    measured += [c for c in others if not wants_text and asked.get(c.name, "numeric") == "numeric"]
    mark = options.decimal or find_decimal(table, measured)
    decimal = mark or "."
    if decimal == ",":
        notes.append("Read numbers with a decimal comma.")
    if options.last_row is None:
        refuse_totals(table, decimal)

    target, splits = _fit_target(
        table, column, options, decimal, (valid_fraction, test_fraction), seed
    )
    notes += _target_notes(target, column, is_inferred=options.task is None)
    inputs: dict[str, Any]
    if wants_text:
        inputs = {"text": inference.find_text(table, others, asked).name}
        notes.append(f"Text: {inputs['text']!r}. No other column is used.")
    else:
        kinds, remarks = inference.infer_kinds(table, others, asked, decimal)
        inputs = _fit_features(table, kinds, remarks, decimal, splits["train"])
        notes += remarks
    file = {key: getattr(options, key) for key in FileOptions.model_fields}
    encoder = Encoder(
        target,
        FileOptions.from_dict(file | {"delimiter": table.delimiter or None, "decimal": mark}),
        unnamed_columns=len(table.columns) if options.header_row == 0 and table.delimiter else 0,
        **inputs,
    )
    if encoder.width > MAX_FEATURES:
        raise InputError(
            f"{table.path} makes {encoder.width:,} features, but the limit is {MAX_FEATURES:,}. "
            "List the columns with the most categories in data.ignore."
        )
    dataset, remarks = encoder.encode(table, decimal, with_targets=True)
    datasets = {split: dataset.take(rows) for split, rows in splits.items() if len(rows)}
    return PreparedTable(datasets, encoder, notes + remarks, table)


def _fit_target(
    table: Table,
    column: Column,
    options: TableOptions,
    decimal: str,
    fractions: tuple[float, float],
    seed: int,
) -> tuple[targets.Classes | targets.RegressionTarget, _Splits]:
    if len(set(map(categories.identity, column.values[1:100].tolist()))) == 1:
        raise InputError(
            f"{table.path}: the target {column.name!r} is {show(column.values[1])} in every row, "
            "so there is nothing to learn. Check data.target and data.missing."
        )
    if options.task == "classification" or (
        options.task is None and targets.is_classification(table, column, decimal)
    ):
        classes = targets.Classes.fit(table, column)
        return classes, _split(classes.encode(table, column, decimal), *fractions, seed)
    numbers = targets.numeric_targets(table, column, decimal)[column.codes]
    # Each stratum keeps a row for training, so it needs several rows.
    edges = np.linspace(0, 1, min(_QUANTILES, len(numbers) // 5), endpoint=False)[1:]
    splits = _split(np.searchsorted(np.quantile(numbers, edges), numbers), *fractions, seed)
    mean, std = column_mean_and_std(numbers[splits["train"]])
    return targets.RegressionTarget(column.name, mean, std), splits


def _split(strata: NDArray[Any], valid_fraction: float, test_fraction: float, seed: int) -> _Splits:
    rest, test = stratified_split(strata, test_fraction, seed)
    train, valid = stratified_split(strata[rest], valid_fraction / (1 - test_fraction), seed)
    return {"train": rest[train], "valid": rest[valid], "test": test}


def _target_notes(
    target: targets.Classes | targets.RegressionTarget, column: Column, is_inferred: bool
) -> list[str]:
    overrule = " data.task overrules this." if is_inferred else ""
    if isinstance(target, targets.RegressionTarget):
        scale = f"mean {target.mean:.4g} and standard deviation {target.std:.4g}"
        return [f"Regression of {target.name!r}, with {scale}.{overrule}"]
    counts = categories.tally(column)
    sizes = listed(f"{show(name)} ({counts[name]:,})" for name in target.classes)
    notes = [f"Classification of {target.name!r} into {len(counts):,} classes: {sizes}.{overrule}"]
    if alone := [show(name) for name in target.classes if counts[name] == 1]:
        notes.append(f"These classes have a single row, and may be typos: {listed(alone)}.")
    return notes + categories.spelling_notes(column)


def _fit_features(
    table: Table,
    kinds: dict[str, inference.ColumnKind],
    remarks: list[str],
    decimal: str,
    rows: NDArray[np.intp],
) -> dict[str, Any]:
    numeric = [table.columns[name] for name, kind in kinds.items() if kind == "numeric"]
    categorical = [table.columns[name] for name, kind in kinds.items() if kind == "categorical"]
    if not numeric and not categorical:
        problem = f"{table.path} has no numeric or categorical column besides the target."
        raise InputError("\n  ".join([problem, *remarks]))
    return {
        "numeric": [Numeric.fit(table, column, decimal, rows) for column in numeric],
        "categorical": [Categorical.fit(column, rows) for column in categorical],
    }
