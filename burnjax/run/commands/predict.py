"""`burnjax predict`."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import scipy.special

from burnjax import data
from burnjax.core import InputError, Module
from burnjax.data.tabular import write_csv
from burnjax.run.config.data.base import Unlabelled
from burnjax.run.config.loader import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.trained import Trained, load_run


def predict(
    run: Path, paths: Sequence[Path], format: str, file: TextIO, overrides: Sequence[str] = ()
) -> None:
    """Write a line for each item. All the inputs are read before the first is written."""
    trained = load_run(run, overrides)
    if trained.preprocessing.task not in ("classification", "regression"):
        advice = "burnjax generate" if trained.preprocessing.tokenizer else "store.load, in Python"
        raise InputError(f"{run} is neither a classifier nor a regression. Use {advice}.")
    section = trained.config.data
    inputs = [
        section.read_unlabelled(path, trained.preprocessing, trained.data_keys_set)
        for path in paths
    ]
    _say(note for each in inputs for note in each.notes)
    origins = dict.fromkeys(name for each in inputs for name in each.origins)
    records = (origins | record for each in inputs for record in _records(trained, each))
    if format == "jsonl":
        file.writelines(f"{json.dumps(record)}\n" for record in records)
    else:
        write_csv(_as_rows(records), file)


@jax.jit
def _outputs(model: Module, inputs: jax.Array) -> Any:
    return model(inputs)


def _records(trained: Trained, inputs: Unlabelled) -> Iterator[Toml]:
    size, origins = trained.config.train.batch_size, zip(*inputs.origins.values(), strict=True)
    for batch in data.DataLoader(inputs.dataset, size, workers=trained.config.data.workers):
        x = trained.preprocessing.inputs(batch[0] if isinstance(batch, tuple) else batch)
        padded = x[np.arange(min(size, len(inputs.dataset))) % len(x)]  # So it compiles once.
        outputs = np.asarray(_outputs(trained.model, padded), np.float64)[: len(x)]
        for row, answer in zip(outputs, _answers(outputs, trained.preprocessing), strict=True):
            origin = dict(zip(inputs.origins, next(origins), strict=True))
            if not (row < np.inf).all() or row.max() == -np.inf:
                raise InputError(
                    f"The model's output is not finite for {origin}. Check its values."
                )
            yield origin | answer


def _answers(outputs: Any, preprocessing: Preprocessing) -> Iterator[Toml]:
    with np.errstate(invalid="ignore"):
        values = scipy.special.softmax(outputs, 1) if preprocessing.classes else None
    if values is None:
        for value in preprocessing.in_target_units(outputs, np.float64).tolist():
            yield {"prediction": value}
        return
    for shares in values:
        rounded = (float(f"{share:.7g}") for share in shares)  # All that float32 logits give.
        probabilities = dict(zip(preprocessing.classes, rounded, strict=True))
        yield {"prediction": preprocessing.classes[shares.argmax()], "probabilities": probabilities}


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


def _say(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
