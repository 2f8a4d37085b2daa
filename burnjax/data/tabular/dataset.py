"""Encoded rows, as a dataset."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclasses.dataclass(frozen=True)
class Features:
    """A `[rows, width]` matrix, whose one-hot part and bins are formed a batch at a time."""

    numbers: NDArray[np.float32]  # [rows, n]: the first n inputs.
    ones: NDArray[np.int32]  # [rows, m]: which of the other inputs are 1. An entry of -1 sets none.
    bins: NDArray[np.float32]  # [3, b]: the last b inputs, as an index of `numbers` and two edges.
    width: int

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        dense = np.zeros((len(rows), self.width), np.float32)
        dense[:, : self.numbers.shape[1]] = self.numbers[rows]
        ones = self.ones[rows]
        dense[np.nonzero(ones >= 0)[0], ones[ones >= 0]] = 1
        source, low, high = self.bins[:, None]
        shares = (dense[:, source[0].astype(int)] - low) / np.maximum(high - low, 1e-6)
        dense[:, self.width - shares.shape[1] :] = shares.clip(0, 1) - 0.5
        return dense


@dataclasses.dataclass(frozen=True)
class TableDataset:
    """A table's encoded rows. Items are `(inputs, target)`, or `(inputs,)` without targets.

    Inputs are `[width]` float32 features, or a string. A target is an int32 class number, a
    standardized float32 or `[targets]` of them, or `[labels]` of 0 and 1.
    """

    _inputs: Features | NDArray[np.object_]
    _targets: NDArray[Any] | None
    _lines: NDArray[np.intp]
    _rows: NDArray[np.intp]  # The splits of a table share its arrays.

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(array[0] for array in self.batch([index]))

    def batch(self, indices: ArrayLike) -> tuple[NDArray[Any], ...]:
        """Return those items, stacked."""
        rows = self._rows[np.asarray(indices, np.intp)]
        return tuple(part[rows] for part in (self._inputs, self._targets) if part is not None)

    @property
    def targets(self) -> NDArray[Any] | None:
        """All the items' targets."""
        return None if self._targets is None else self._targets[self._rows]

    @property
    def lines(self) -> NDArray[np.intp]:
        """The row of the file that each item came from."""
        return self._lines[self._rows]
