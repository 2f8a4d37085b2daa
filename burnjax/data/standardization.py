"""The mean and the standard deviation by which inputs and regression targets are standardized."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistic = float | tuple[float, ...]  # One for all values, or one for each index of the last dim.

_VALUES_PER_CHUNK = 2**22


def mean_and_std(values: NDArray[Any], by_column: bool = False) -> tuple[Statistic, Statistic]:
    """Measure all of an array, or each index of its last dim. A constant's std is 1."""
    rows = values.reshape(-1, values.shape[-1] if by_column else 1)
    # In chunks, because a float64 copy of a set of images is several times its size.
    mean, std = _moments(rows, chunks=-(-rows.size // _VALUES_PER_CHUNK))
    std[std == 0] = 1
    return (tuple(mean.tolist()), tuple(std.tolist())) if by_column else (mean.item(), std.item())


def column_mean_and_std(numbers: NDArray[np.float64]) -> tuple[float, float]:
    """Measure a table's `[rows]` column, without its NaNs, which are blanks.

    A constant's std is its magnitude, and at least 1, so that new rows that differ stay small.
    """
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return 0.0, 1.0
    mean, std = _moments(present[:, None], chunks=1)
    return mean.item(), std.item() or max(abs(float(present[0])), 1.0)


def _moments(rows: NDArray[Any], chunks: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    mean = rows.mean(0, dtype=np.float64)
    squares = sum(np.square(chunk - mean).sum(0) for chunk in np.array_split(rows, chunks))
    std = np.asarray(np.sqrt(squares / len(rows)))
    std[rows.min(0) == rows.max(0)] = 0  # Rounding in the mean may have left a little.
    return mean, std
