"""Which rows of a table are held out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.datasets import stratified_split
from burnjax.data.tabular import categories, dates
from burnjax.data.tabular.checks import only_numbers
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.table import Column, Rows, Table


def split_rows(
    table: Table, strata: NDArray[Any], options: TableOptions, seed: int
) -> dict[str, Rows]:
    """Return the rows of those of train, valid and test that have any."""
    valid_fraction, test_fraction = options.valid_fraction, options.test_fraction
    if valid_fraction + test_fraction >= 1:
        raise InputError(
            f"data.valid_fraction is {valid_fraction} and data.test_fraction is {test_fraction}, "
            "which leaves nothing to train on. Expected a sum below 1."
        )
    if options.split_by_time and options.split_by_group:
        raise InputError("Got data.split_by_time and data.split_by_group, but expected one.")
    key = "split_by_time" if options.split_by_time else "split_by_group"
    name = getattr(options, key)
    order = None if name is None else _order(table.column(name, f"data.{key} names"), key, seed)

    def hold_out(rows: Rows, fraction: float) -> tuple[Rows, Rows]:
        if not fraction:
            return rows, rows[:0]
        if order is None:
            kept, held = stratified_split(strata[rows], fraction, seed)
            return rows[kept], rows[held]
        # Cut where the value changes, as near to the fraction as that allows.
        values, before = np.unique(np.sort(order[rows]), return_index=True)
        if len(values) < 2:
            raise InputError(f"data.{key} names a column with too few values to fill each split.")
        cuts = np.abs(before[1:] - (1 - fraction) * len(rows))
        is_held = order[rows] >= values[1 + cuts.argmin()]
        return rows[~is_held], rows[is_held]

    rest, test = hold_out(np.arange(len(table)), test_fraction)
    train, valid = hold_out(rest, valid_fraction / (1 - test_fraction))
    return {name: x for name, x in (("train", train), ("valid", valid), ("test", test)) if len(x)}


def _order(column: Column, key: str, seed: int) -> NDArray[Any]:
    """Return a number for each row, of which the highest are held out."""
    if key == "split_by_time":
        order = dates.parse_dates(column) if dates.holds_dates(column) else only_numbers(column)
    else:
        groups = categories.in_order(list(categories.tally(column)))
        order = np.random.default_rng(seed).random(len(groups))[categories.look_up(column, groups)]
    column.refuse(column.is_blank | np.isnan(order), f"but data.{key} needs a value in each row.")
    return order
