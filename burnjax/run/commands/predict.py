"""`burnjax predict`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from burnjax.data._internal import write_csv
from burnjax.run.config.types import Toml
from burnjax.run.predictor import load_supervised, records_for_files


def predict(
    run: Path, paths: Sequence[Path], format: str, file: TextIO, overrides: Sequence[str] = ()
) -> None:
    """Write a line for each item. All the inputs are read before the first is written."""
    trained = load_supervised(run, overrides)
    records = records_for_files(trained, paths)
    if format == "jsonl":
        file.writelines(f"{json.dumps(record, default=str)}\n" for record in records)
    else:
        separator = getattr(trained.config.data, "label_separator", None) or ";"
        write_csv(_as_rows(records, separator), file)


def _as_rows(records: Iterable[Toml], separator: str) -> Iterator[Iterable[Any]]:
    for number, record in enumerate(records):
        cells: Toml = {}
        for name, value in record.items():
            if name in ("prediction", "probabilities") and isinstance(value, dict):
                prefix = "prediction" if name == "prediction" else "probability"
                cells |= {f"{prefix}_{key}": each for key, each in value.items()}
            elif name == "prediction" and isinstance(value, list) and "probabilities" in record:
                cells[name] = separator.join(value)
            elif name == "prediction" and isinstance(value, list) and isinstance(value[0], str):
                cells[name] = " ".join(value)  # A tag for each word.
            elif name == "prediction" and isinstance(value, list):
                cells[name], *rest = np.ravel(value).tolist()
                cells |= {f"prediction_{at}": each for at, each in enumerate(rest, start=2)}
            else:
                cells[name] = value
        if number == 0:
            yield cells.keys()
        yield cells.values()
