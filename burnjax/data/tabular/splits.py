"""Which rows of a table are held out."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data import duplicates
from burnjax.data.duplicates import Groups
from burnjax.data.tabular import categories, dates, inference
from burnjax.data.tabular.checks import only_numbers
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.table import Column, Numbers, Rows, Table, counted

SplitRows = dict[str, Rows]  # Those of train, valid and test that have any.
FindDuplicates = Callable[[Column], Groups | None]

_HoldOut = Callable[[Rows, float], tuple[Rows, Rows]]
_MIN_TIMES, _MIN_STEPS = 3, 20


def split_as_asked(
    table: Table, strata: NDArray[Any], options: TableOptions, seed: int
) -> SplitRows:
    """Split by the column that a key names, or else row by row at random."""
    if options.split_by_time and options.split_by_group:
        raise InputError("Got data.split_by_time and data.split_by_group, but expected one.")
    if not (name := options.split_by_time or options.split_by_group):
        return _split(len(table), options, _at_random(strata, None, seed))
    key = "split_by_time" if options.split_by_time else "split_by_group"
    order = _order(table.column(name, f"data.{key} names"), key, seed)
    splits = _split(len(table), options, _highest(order))
    if not _are_filled(splits, options):
        raise InputError(f"data.{key} names a column with too few values to fill each split.")
    return splits


def split_rows(
    table: Table,
    strata: NDArray[Any],
    labels: NDArray[Any] | None,
    inputs: inference.Inputs,
    options: TableOptions,
    seed: int,
    find_duplicates: FindDuplicates | None = None,
) -> tuple[SplitRows, list[str]]:
    """Return the splits and notes. Unless a key says how, split by time, or else at random.

    `labels` are the rows' classes, if any. `find_duplicates` compares cells that are paths.
    """
    held = options.valid_fraction + options.test_fraction
    if options.split_by_time or options.split_by_group or not held:
        return split_as_asked(table, strata, options, seed), []
    groups = _duplicates(table, inputs, find_duplicates)
    notes = duplicates.duplicates_note(groups)
    used = {*inputs.numeric, *inputs.dates, *inputs.categorical}
    no_times = [*options.targets, *filter(None, [inputs.text])]
    columns = () if options.split_by_time is False else table.others(no_times)
    for column, times in _time_columns(columns, used - {*inputs.dates}):
        if labels is not None and inference.is_sorted_by_class(labels[times.argsort(stable=True)]):
            if column.name not in used:
                continue
            raise InputError(
                f"{table.path} has one class after another in the order of {column.name!r}, so "
                "that column gives the target away, and the latest rows are of one class. List it "
                "in data.ignore, or set data.split_by_time = false to keep it."
            )
        if groups is not None:  # A duplicate goes where its first occurrence does.
            earliest = np.full(len(table), np.inf)
            np.minimum.at(earliest, groups, times)
            times = earliest[groups]
        splits = _split(len(table), options, _highest(times))
        if _are_filled(splits, options) and len(splits["train"]) >= (1 - held) * len(table) / 2:
            latest = counted(len(table) - len(splits["train"]), "row")
            return splits, [
                *notes,
                f"The rows are in the order of {column.name!r}, so the latest {latest} are held "
                "out. data.split_by_time = false splits at random.",
            ]
    return _split(len(table), options, _at_random(strata, groups, seed)), notes


def _split(count: int, options: TableOptions, hold_out: _HoldOut) -> SplitRows:
    valid_fraction, test_fraction = options.valid_fraction, options.test_fraction
    if valid_fraction + test_fraction >= 1:
        raise InputError(
            f"data.valid_fraction is {valid_fraction} and data.test_fraction is {test_fraction}, "
            "which leaves nothing to train on. Expected a sum below 1."
        )
    train, held = np.arange(count), {}
    for name, fraction in ("test", test_fraction), ("valid", valid_fraction / (1 - test_fraction)):
        if fraction:
            train, held[name] = hold_out(train, fraction)
    return {name: x for name, x in [("train", train), *reversed(held.items())] if len(x)}


def _are_filled(splits: SplitRows, options: TableOptions) -> bool:
    return len(splits) == 1 + bool(options.valid_fraction) + bool(options.test_fraction)


def _at_random(strata: NDArray[Any], groups: Groups | None, seed: int) -> _HoldOut:
    def hold_out(rows: Rows, fraction: float) -> tuple[Rows, Rows]:
        own = None if groups is None else groups[rows]
        kept, held = duplicates.grouped_split(strata[rows], own, fraction, seed)
        return rows[kept], rows[held]

    return hold_out


def _highest(order: NDArray[Any]) -> _HoldOut:
    def hold_out(rows: Rows, fraction: float) -> tuple[Rows, Rows]:
        # Cut where the value changes, as near to the fraction as that allows.
        values, before = np.unique(np.sort(order[rows]), return_index=True)
        if len(values) < 2:
            return rows, rows[:0]
        cuts = np.abs(before[1:] - (1 - fraction) * len(rows))
        is_held = order[rows] >= values[1 + cuts.argmin()]
        return rows[~is_held], rows[is_held]

    return hold_out


def _order(column: Column, key: str, seed: int) -> NDArray[Any]:
    """Return a number for each row, of which the highest are held out."""
    if key == "split_by_time":
        order = dates.parse_dates(column) if dates.holds_dates(column) else only_numbers(column)
    else:
        column = column.as_words
        groups = categories.in_order(list(categories.tally(column)))
        order = np.random.default_rng(seed).random(len(groups))[categories.look_up(column, groups)]
    column.refuse(column.is_blank | np.isnan(order), f"but data.{key} needs a value in each row.")
    return order


def _duplicates(
    table: Table, inputs: inference.Inputs, find: FindDuplicates | None
) -> Groups | None:
    """Rows are compared as the model sees them, and so without their identifiers."""
    if inputs.text is not None:
        column = table.column(inputs.text)
        return find(column) if find else duplicates.text_groups(column.as_words.text.to_pylist())
    words = [x.as_words for x in table.select(inputs.categorical)]
    return duplicates.column_groups(
        [
            *(x.numbers for x in table.select(inputs.numeric)),
            *map(dates.parse_dates, table.select(inputs.dates)),
            *(categories.look_up(x, list(x.counts)) for x in words),
        ]
    )


def _time_columns(
    columns: Collection[Column], no_dates: Collection[str]
) -> Iterator[tuple[Column, Numbers]]:
    """Yield the columns whose times the rows follow, inputs or not, with those of dates first."""
    dated = [x for x in columns if x.name not in no_dates and dates.holds_dates(x)]
    for column in dated:
        with contextlib.suppress(InputError):  # An ignored column need not be readable.
            times = dates.parse_dates(column, dates.POSIX_YEAR_MAX)  # The same in any year.
            if _are_in_order(times, may_restart=bool((np.abs(times) > dates.DAY).any())):
                yield column, _filled(times)
    for column in filter(inference.may_be_times, columns):
        is_years = inference.may_be_years(column)
        # A month or a day that starts again is a place in a cycle.
        if _are_in_order(column.numbers, may_restart=column.name.lower() == "year" or is_years):
            yield column, _filled(column.numbers)


def _are_in_order(times: Numbers, may_restart: bool) -> bool:
    """Rising or falling. With `may_restart`, also several series that follow one another."""
    steps = np.sign(np.diff(known := times[~np.isnan(times)]))
    net, changes = abs(steps.sum()), np.count_nonzero(steps)
    if len(known) <= max(_MIN_STEPS, len(times) / 2) or changes < _MIN_TIMES - 1:
        return False
    return bool(net == changes or (may_restart and changes >= _MIN_STEPS and 2 * net > changes))


def _filled(times: Numbers) -> Numbers:
    """A row without a time lies between its neighbours."""
    rows, is_known = np.arange(len(times)), ~np.isnan(times)
    return np.where(is_known, times, np.interp(rows, rows[is_known], times[is_known]))
