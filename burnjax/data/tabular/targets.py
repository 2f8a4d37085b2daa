"""The column to predict: its task, and its values as a model sees them."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from burnjax.core.config import Config
from burnjax.core.errors import InputError
from burnjax.data.tabular import categories
from burnjax.data.tabular.features import Scale
from burnjax.data.tabular.inference import SMALL_CARDINALITY, are_typos, is_mostly_distinct
from burnjax.data.tabular.numbers import not_a_number, not_numbers, parse_numbers
from burnjax.data.tabular.table import Column, Table, counted, listed, show
from burnjax.data.task_inference import MAX_CLASSES, is_label_column


class Classes(Config):
    """Class `i` is `classes[i]`, spelled as in the training file."""

    name: str = Field(description="The column.")
    classes: tuple[str, ...] = Field(min_length=2, description="The class names.")

    @classmethod
    def fit(cls, table: Table, column: Column) -> Self:
        if column.distinct > MAX_CLASSES:
            raise InputError(
                f"{table.path}: the target {column.name!r} has {column.distinct:,} classes, but "
                f"the limit is {MAX_CLASSES:,}. Check data.target and data.task."
            )
        return cls(column.name, categories.in_order(list(categories.tally(column))))

    def encode(self, table: Table, column: Column, decimal: str) -> NDArray[np.int32]:
        indices = categories.look_up(column, self.classes)
        if (indices[1:] < 0).any():
            raise InputError(
                f"{table.path}: {table.first_cell(column, indices < 0)}, but the model's classes "
                f"are {listed(map(show, self.classes))}. Correct or delete the row."
            )
        return indices[column.codes]


class RegressionTarget(Scale):
    """A model predicts `(value - mean) / std`."""

    def encode(self, table: Table, column: Column, decimal: str) -> NDArray[np.float32]:
        return self.standardize(table, column, numeric_targets(table, column, decimal))

    def decode(self, outputs: Any) -> NDArray[np.float64]:
        """Return a model's outputs in the units of the column."""
        return np.asarray(outputs, np.float64) * self.std + self.mean


def numeric_targets(table: Table, column: Column, decimal: str) -> NDArray[np.float64]:
    """Return each of the target's values as a number."""
    numbers = parse_numbers(column, decimal)
    if (odd := not_numbers(numbers)).any():
        raise not_a_number(table, column, odd)
    return numbers


def with_targets_only(table: Table, name: str) -> tuple[Table, list[str]]:
    is_blank = table.columns[name].codes == 0
    if is_blank.all():
        raise InputError(f"{table.path}: the target {name!r} is blank in every row.")
    if not is_blank.any():
        return table, []
    note = (
        f"Dropped {counted(is_blank.sum(), 'row')} whose target is blank or in data.missing: "
        f"{listed(map(str, table.lines[is_blank]))}."
    )
    return table.take(~is_blank), [note]


def is_classification(table: Table, column: Column, decimal: str) -> bool:
    numbers = parse_numbers(column, decimal)
    if (odd := not_numbers(numbers)).any():
        if are_typos(column, numbers, odd):
            otherwise = 'If these are classes, set data.task = "classification".'
            raise not_a_number(table, column, odd, otherwise)
        if column.distinct > SMALL_CARDINALITY and is_mostly_distinct(column):
            raise InputError(
                f"{table.path}: the target has {column.distinct:,} values in {len(table):,} rows, "
                f"too many for classes, and {table.first_cell(column, odd)}, which is no number. "
                'Check data.target, or set data.task = "classification".'
            )
        return True
    return is_label_column(np.unique(numbers[1:]), len(table))
