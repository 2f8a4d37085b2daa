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
    records = records_for_files(load_supervised(run, overrides), paths)
    if format == "jsonl":
        file.writelines(f"{json.dumps(record)}\n" for record in records)
    else:
        write_csv(_as_rows(records), file)


def _as_rows(records: Iterable[Toml]) -> Iterator[Iterable[Any]]:
    for number, record in enumerate(records):
        shares = record.pop("probabilities", {})
        if isinstance(record["prediction"], list):
            record["prediction"], *rest = np.ravel(record["prediction"]).tolist()
            record |= {f"prediction_{at}": value for at, value in enumerate(rest, start=2)}
        record |= {f"probability_{name}": share for name, share in shares.items()}
        if number == 0:
            yield record.keys()
        yield record.values()
