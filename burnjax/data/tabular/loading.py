"""The public way in."""

import dataclasses
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnjax._utils.logging import logger
from burnjax.data.datasets import Splits
from burnjax.data.tabular import inference
from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.options import TableOptions
from burnjax.data.tabular.prepare import prepare_table


@dataclasses.dataclass(frozen=True)
class TableSplits(Splits[TableDataset]):
    """What `load_table` returns: `Splits`, with the encoding that was fitted on `train`."""

    _encoder: Encoder = dataclasses.field(repr=False)

    def transform(self, rows: Any) -> NDArray[Any]:
        """Return the inputs for new rows: a file's path, a DataFrame, or a list of dicts."""
        is_path = isinstance(rows, str | PathLike)
        found = self._encoder.read(rows, False) if is_path else self._encoder.encode_rows(rows)
        for note in found.notes:
            logger.info(note)
        return found.dataset.batch(np.arange(len(found.dataset)))[0]

    def inverse_transform_targets(self, outputs: ArrayLike) -> NDArray[np.float64]:
        """Return a regression's `[rows]` or `[rows, targets]` outputs in their columns' units."""
        if self.classes:
            raise TypeError("These targets are classes. Class i is classes[i].")
        parts: Any = getattr(self._encoder.target, "parts", [self._encoder.target])
        mean, std = np.array([(x.mean, x.std) for x in parts]).T
        return np.asarray(np.asarray(outputs) * std + mean)


def load_table(
    path: str | PathLike[str], target: str | list[str], *, seed: int = 0, **options: Any
) -> TableSplits:
    """Read, split and encode a table in CSV, Excel, JSON Lines, Parquet or SQLite, as a run does.

    Args:
        path: The file.
        target: The column to predict, or several.
        seed: Seeds the split.
        **options: Keys of a config's `[data]` table, such as `test_fraction`, `test_path`, `ignore`
            or `split_by_time`. With `text`, the inputs are that column's strings.
    """
    files = {split: options.pop(f"{split}_path", None) for split in ("valid", "test")}
    chosen = TableOptions.from_dict({"target": target, **options})
    find_text = inference.find_text if chosen.text else None
    sets, encoder, notes, _ = prepare_table(path, chosen, seed, held_out=files, find_text=find_text)
    classes = getattr(encoder.target, "classes", ())
    return TableSplits(
        sets["train"], sets.get("valid"), sets.get("test"), classes, (*notes,), encoder
    )
