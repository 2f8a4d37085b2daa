"""Columns as the inputs of a model. The fields' defaults are those of the first release."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from burnjax.core import Config
from burnjax.data.standardization import column_mean_and_std
from burnjax.data.tabular import categories, dates
from burnjax.data.tabular.checks import only_numbers
from burnjax.data.tabular.table import Column, Numbers, Rows

MAX_CATEGORIES = 1_000

Cycle = Literal["day", "week", "year"]

_SOFT_LIMIT = 5.0  # In standard deviations.
_PERIODS: dict[Cycle, float] = {"day": dates.DAY, "week": 7 * dates.DAY, "year": dates.YEAR}
_HARMONICS: dict[Cycle, int] = {"day": 6, "week": 3, "year": 3}


class Scale(Config):
    """The standardization of one column, as `(value - mean) / std`."""

    name: str = Field(description="The column.")
    mean: float = Field(description="Its mean over the training rows.")
    std: PositiveFloat = Field(description="Its standard deviation over the training rows.")

    def standardize(self, column: Column, values: Numbers) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            scaled = ((values - self.mean) / self.std).astype(np.float32)
        around = f"the training rows lie around {self.mean:.3g}"
        column.refuse(np.isinf(scaled), f"which overflows when scaled: {around}. Correct it.")
        return scaled


class Numeric(Scale):
    """A standardized input, whose missing values are imputed with the mean."""

    marks_blanks: bool = Field(description="Whether a second input is a missing indicator.")
    bounds: tuple[float, float] | None = Field(
        default=None,
        description="The training range. Values are clipped to it, and tails squashed.",
    )
    edges: tuple[float, ...] = Field(
        default=(), description="Of the quantile bins, in a piecewise linear encoding."
    )

    @classmethod
    def fit(cls, column: Column, rows: Rows, bins: int) -> Self:
        return cls._fit_values(column.name, only_numbers(column)[rows], bins)

    @classmethod
    def _fit_values(cls, name: str, values: Numbers, bins: int, **others: Any) -> Self:
        present = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        present.sort()
        low, high = np.quantile(present, [0.25, 0.75])
        low, high = (low, high) if low < high else np.quantile(np.unique(present), [0.25, 0.75])
        inliers = present.clip(low - 3 * (high - low), high + 3 * (high - low))  # Tukey's fences.
        bounds, has_blanks = (present.min(), present.max()), bool(np.isnan(values).any())
        edges = np.unique(present[np.arange(bins + 1) * (len(present) - 1) // max(bins, 1)])
        others |= {"bounds": bounds, "edges": edges.tolist() if len(edges) > 2 else ()}
        return cls(name, *column_mean_and_std(inliers), has_blanks, **others)

    @property
    def width(self) -> int:
        """The number of inputs, without the missing indicator and the bins."""
        return 1

    def values(self, column: Column) -> Numbers:
        return only_numbers(column)

    def encode(self, column: Column, values: Numbers) -> list[NDArray[Any]]:
        """Return each input for all rows, with NaN for a blank."""
        if self.bounds is None:
            return [self.standardize(column, values)]
        return [self.squashed(values.clip(*self.bounds))]

    def squashed(self, values: Numbers) -> Numbers:
        scaled = ((values - self.mean) / self.std).clip(-1e9, 1e9)
        return np.asarray(scaled / np.sqrt(1 + (scaled / _SOFT_LIMIT) ** 2))


class Date(Numeric):
    """A trend, and the sines and cosines of the place in each cycle."""

    cycles: tuple[Cycle, ...] = Field(default=(), description="Those that the training rows cover.")
    dayfirst: bool | None = Field(default=None, description="The training file's order, if any.")
    timezone: str | None = Field(default=None, description="The zone of the clock, if it is known.")
    two_digit_year_max: int | None = Field(default=None, description="For a later file's years.")

    @classmethod
    def fit(cls, column: Column, rows: Rows, bins: int) -> Self:
        dayfirst = dates.find_dayfirst(column)
        seconds = (every := dates.parse_dates(column))[rows]
        steps = np.diff(distinct := np.unique(seconds[~np.isnan(seconds)]))
        is_covered = {
            "day": len(np.unique(distinct % dates.DAY)) > 1,
            "week": steps.min(initial=np.inf) < 7 * dates.DAY and steps.sum() >= 7 * dates.DAY,
            "year": steps.min(initial=np.inf) < 360 * dates.DAY and steps.sum() >= 330 * dates.DAY,
        }
        cycles = [cycle for cycle, covered in is_covered.items() if covered]
        return cls._fit_values(
            column.name,
            seconds,
            bins,
            cycles=cycles,
            dayfirst=dayfirst,
            timezone=dates.find_timezone(column),
            two_digit_year_max=dates.find_year_max(every),
        )

    @property
    def width(self) -> int:
        return 1 + sum(2 * _HARMONICS[cycle] for cycle in self.cycles)

    def values(self, column: Column) -> Numbers:
        return dates.parse_like(column, self.dayfirst, self.timezone, self.two_digit_year_max)

    def encode(self, column: Column, values: Numbers) -> list[NDArray[Any]]:
        inputs = super().encode(column, values)
        for cycle in self.cycles:
            whole = values // dates.DAY * dates.DAY if cycle == "week" else values  # The weekday.
            angle = (2 * np.pi * (whole / _PERIODS[cycle] % 1)).astype(np.float32)
            inputs += [
                f(angle * (k + 1)) for k in range(_HARMONICS[cycle]) for f in (np.sin, np.cos)
            ]
        return inputs


class Categorical(Config):
    """A one-hot input. The blank may be a category, and an unknown category is all zeros."""

    name: str = Field(description="The column.")
    categories: tuple[str, ...] = Field(description="The categories, in the inputs' order.")
    by_spelling: bool = Field(default=False, description="Whether 3.1 and 3.10 may differ.")

    @classmethod
    def fit(cls, column: Column, rows: Rows) -> Self:
        counts = categories.tally(column.take(rows), categories.holds_codes(column))
        commonest = sorted(counts, key=lambda name: (-counts[name], name))[:MAX_CATEGORIES]
        return cls(column.name, categories.in_order(commonest), by_spelling=True)
