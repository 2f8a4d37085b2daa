"""`burnjax predict`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np

from burnjax import data
from burnjax._utils.logging import logger
from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.data._internal import write_csv
from burnjax.run.config.data.base import Unlabelled
from burnjax.run.config.types import Toml
from burnjax.run.trained import Trained, load_run
from burnjax.train._internal import is_ready_model


def predict(
    run: Path, paths: Sequence[Path], format: str, file: TextIO, overrides: Sequence[str] = ()
) -> None:
    """Write a line for each item. All the inputs are read before the first is written."""
    trained = load_run(run, overrides)
    if not trained.preprocessing.task.has_targets:
        advice = "burnjax generate" if trained.preprocessing.tokenizer else "store.load, in Python"
        raise InputError(f"{run} is neither a classifier nor a regression. Use {advice}.")
    section = trained.config.data
    inputs = [
        section.read_unlabelled(path, trained.preprocessing, trained.data_keys_set)
        for path in paths
    ]
    for note in (note for each in inputs for note in each.notes):
        logger.info(note)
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
    pads = trained.config.train.pad_batches or is_ready_model(trained.model)  # To compile once.
    for batch in data.DataLoader(inputs.dataset, size, workers=trained.config.data.workers):
        x = trained.preprocessing.inputs(batch[0] if isinstance(batch, tuple) else batch)
        padded = x[np.arange(min(size, len(inputs.dataset))) % len(x)] if pads else x
        outputs = to_numpy(_outputs(trained.model, padded)).astype(np.float64)[: len(x)]
        answers = trained.preprocessing.task.answers(outputs, trained.preprocessing)
        for row, answer in zip(outputs, answers, strict=True):
            origin = dict(zip(inputs.origins, next(origins), strict=True))
            if not (row < np.inf).all() or row.max() == -np.inf:
                raise InputError(
                    f"The model's output is not finite for {origin}. Check its values."
                )
            yield origin | answer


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
