"""From a file to the splits that a run trains on."""

import dataclasses
from collections.abc import Mapping
from os import PathLike
from typing import NamedTuple

from burnjax.core import InputError
from burnjax.data.tabular import categories, checks, inference, leakage, targets
from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.features import Categorical, Date, Numeric
from burnjax.data.tabular.options import VERSION, FileOptions, TableOptions
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.splits import FindDuplicates, split_as_asked, split_rows
from burnjax.data.tabular.table import Column, Rows, Table, release_memory

MAX_FEATURES = 200_000

_MAX_COLUMNS_WITH_BINS = 200


class PreparedTable(NamedTuple):
    splits: dict[str, TableDataset]  # Those of train, valid and test that have rows.
    encoder: Encoder
    notes: list[str]
    tables: list[Table]  # The rows that have a target, from each file.


def prepare_table(
    path: str | PathLike[str],
    options: TableOptions,
    seed: int = 0,
    *,
    held_out: Mapping[str, str | PathLike[str] | None] = {},
    find_text: inference.FindColumn | None = None,
    find_duplicates: FindDuplicates | None = None,
    encoder: Encoder | None = None,
    plain_split: bool = False,
) -> PreparedTable:
    """Read a table, split it, and fit an encoder on the training rows unless one is given.

    `held_out` has the files of valid and test. With `find_text`, its column is the only input.
    With `plain_split`, the split of an encoder's run takes no account of duplicates or time order.
    """
    files = {split: file for split, file in held_out.items() if file is not None}
    options = options.replace(**{f"{split}_fraction": 0.0 for split in files})
    if encoder is not None:
        options = options.replace(encoding=options.encoding or encoder.encoding)
    named = [*options.targets, *options.numeric, *options.categorical, *options.ignore]
    table = read_table(path, options, named, encoder.version if encoder else VERSION)
    asked = inference.kinds_asked_for(table, options)
    if not targets.lists_labels(columns := table.select(options.targets), options):
        table = targets.with_targets_only(table, columns, encoder.target if encoder else None)
    # In another format, or beside a file that may have one, the cells are the run's fingerprint.
    keeps_text = table.columns if table.delimiter is None or files else asked
    if encoder is not None and [*targets.names_of(encoder.target)] == [x.name for x in columns]:
        table, notes = table.with_decimal(encoder.file.decimal), list[str]()
        table.drop_text(x.name for x in encoder.numeric if x.name not in keeps_text)
        strata = targets.strata(encoder.target, table.select(options.targets))
        if plain_split:
            splits = split_as_asked(table, strata, options, seed)
        else:
            features = encoder.numeric, encoder.dates, encoder.categorical
            numeric, dated, categorical = ([x.name for x in each] for each in features)
            inputs = inference.Inputs([], [], numeric, dated, categorical, encoder.text)
            labels = strata if isinstance(encoder.target, targets.Classes) else None
            splits, _ = split_rows(table, strata, labels, inputs, options, seed, find_duplicates)
    else:
        decimal = options.decimal or _find_decimal(table, options, asked, not find_text)
        table, options = table.with_decimal(decimal), options.replace(decimal=decimal)
        if options.last_row is None:
            checks.refuse_totals(table)
        classes = targets.find_classes(table.select(options.targets), options)
        strata = targets.strata(classes, table.select(options.targets))
        labels = strata if isinstance(classes, targets.Classes) else None
        inputs = inference.choose_inputs(table, options, asked, find_text, labels)
        markers = categories.markers_among_numbers(table.select(inputs.numeric))
        words = [
            categories.with_markers_settled(x, markers) for x in table.select(inputs.categorical)
        ]
        table.drop_text(name for name in inputs.numeric if name not in keeps_text)
        splits, how = split_rows(table, strata, labels, inputs, options, seed, find_duplicates)
        encoder, notes = _fit(table, classes, inputs, words, splits["train"], options)
        notes += how
    release_memory()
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


def _find_decimal(
    table: Table, options: TableOptions, asked: inference.Kinds, has_features: bool
) -> str | None:
    measured = [] if options.task == "classification" else table.select(options.targets)
    if has_features:
        inputs = table.others(options.targets)
        measured += [x for x in inputs if asked.get(x.name, "numeric") == "numeric"]
    return checks.find_decimal(table, measured)


def _fit(
    table: Table,
    classes: targets.Classes | targets.Labels | None,
    inputs: inference.Inputs,
    categorical: list[Column],
    rows: Rows,
    options: TableOptions,
) -> tuple[Encoder, list[str]]:
    columns = table.select(options.targets)
    bins = options.bins if len(inputs.numeric) <= _MAX_COLUMNS_WITH_BINS else 0
    file = {key: getattr(options, key) for key in FileOptions.model_fields}
    file |= {"delimiter": table.delimiter or None, "encoding": options.encoding or "utf-8"}
    is_unnamed = options.header_row == 0 and len(table.columns) > 1
    measured = table.select(inputs.numeric) + ([] if classes else columns)
    encoder = Encoder(
        classes or targets.fit_regression(columns, rows),
        FileOptions.from_dict(file),
        numeric=tuple(Numeric.fit(table.column(x), rows, bins) for x in inputs.numeric),
        dates=tuple(Date.fit(table.column(x), rows, bins) for x in inputs.dates),
        categorical=tuple(Categorical.fit(x, rows) for x in categorical),
        text=inputs.text,
        identifiers=tuple(inputs.identifiers),
        unnamed_columns=len(table.columns) if is_unnamed else 0,
        durations=tuple((x.name, x.duration_format) for x in measured if x.duration_format),
        version=VERSION,
    )
    if encoder.width > MAX_FEATURES:
        raise InputError(
            f"{table.path} makes {encoder.width:,} features, but the limit is {MAX_FEATURES:,}. "
            "List the columns with the most categories in data.ignore."
        )
    notes = targets.target_notes(encoder.target, columns, is_inferred=options.task is None)
    notes += inputs.notes + leakage.target_leakage_notes(encoder, table)
    return encoder, notes
