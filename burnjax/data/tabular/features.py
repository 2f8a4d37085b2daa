"""Columns as the inputs of a model: standardized numbers, and one-hot categories."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from burnjax.core import Config, InputError
from burnjax.data.standardization import column_mean_and_std
from burnjax.data.tabular import categories
from burnjax.data.tabular.numbers import (
    neither_numbers_nor_placeholders,
    not_a_number,
    parse_numbers,
)
from burnjax.data.tabular.table import Codes, Column, Table

MAX_CATEGORIES = 1_000


class Scale(Config):
    """The standardization of one column, as `(value - mean) / std`."""

    name: str = Field(description="The column.")
    mean: float = Field(description="Its mean over the training rows.")
    std: PositiveFloat = Field(description="Its standard deviation over the training rows.")

    def standardize(
        self, table: Table, column: Column, numbers: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Given the number of each of the column's values, return those of its rows."""
        with np.errstate(over="ignore"):
            scaled = ((numbers - self.mean) / self.std).astype(np.float32)
        if np.isinf(scaled).any():
            raise InputError(
                f"{table.path}: {table.first_cell(column, np.isinf(scaled))}, which overflows "
                f"when scaled: the training rows lie around {self.mean:.3g}. Correct it."
            )
        return scaled[column.codes]


class Numeric(Scale):
    """A standardized input, whose missing values are imputed with the mean."""

    marks_blanks: bool = Field(description="Whether a second input is a missing indicator.")

    @classmethod
    def fit(cls, table: Table, column: Column, decimal: str, rows: NDArray[np.intp]) -> Self:
        numbers = _numbers(table, column, decimal)[column.codes[rows]]
        return cls(column.name, *column_mean_and_std(numbers), bool(np.isnan(numbers).any()))

    def encode(self, table: Table, column: Column, decimal: str) -> NDArray[np.float32]:
        """Return each row's standardized number, or NaN for a blank."""
        return self.standardize(table, column, _numbers(table, column, decimal))


class Categorical(Config):
    """A one-hot input. The blank may be a category, and an unknown category is all zeros."""

    name: str = Field(description="The column.")
    categories: tuple[str, ...] = Field(description="The categories, in the inputs' order.")

    @classmethod
    def fit(cls, column: Column, rows: NDArray[np.intp]) -> Self:
        counts = categories.tally(column.take(rows))
        commonest = sorted(counts, key=lambda name: (-counts[name], name))[:MAX_CATEGORIES]
        return cls(column.name, categories.in_order(commonest))

    def encode(self, column: Column) -> Codes:
        """Return each row's index among the categories, or -1."""
        return categories.look_up(column, self.categories)[column.codes]


def _numbers(table: Table, column: Column, decimal: str) -> NDArray[np.float64]:
    numbers = parse_numbers(column, decimal)
    if (odd := neither_numbers_nor_placeholders(column, numbers)).any():
        raise not_a_number(table, column, odd)
    return numbers
