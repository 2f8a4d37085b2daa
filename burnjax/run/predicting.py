"""`burnjax evaluate`, `predict` and `generate`."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import optax
import scipy.special

from burnjax import data, train
from burnjax.core import InputError, Module
from burnjax.data.tables import write_csv
from burnjax.run import folder, objectives, provenance
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.reading import Table
from burnjax.run.sources.base import Unlabelled
from burnjax.run.trained import Trained, load_run
from burnjax.train.history import for_json


def evaluate(run: Path, path: Path | None, overrides: Sequence[str] = ()) -> Table:
    """Score the data at `path`, or else the run's own test or validation split."""
    trained = load_run(run, overrides)
    known, section, options = trained.known, trained.config.data, trained.config.train
    if path is None:
        if any(override.lstrip().startswith("data.") for override in overrides):
            raise InputError("--set data.* says how to read --data, so it needs that too.")
        split, dataset = _held_out(run, trained)
    else:
        dataset, notes = section.read_labelled(path, known, trained.data_keys_set)
        _say(notes)
    loader = section.loader(dataset, known, options.batch_size)
    loss, chosen = objectives.choose(options, known, trained.model, loader)
    learner = train.Learner(loss, optax.identity(), metrics=chosen, precision=options.precision)
    figures = learner.evaluate(trained.model, loader)
    return {**({"split": split} if path is None else {}), "rows": len(dataset), **for_json(figures)}


def _held_out(run: Path, trained: Trained) -> tuple[str, Any]:
    config = trained.config
    try:
        prepared = config.data.prepare(config.model.needs(config.top.seed))
    except InputError as error:
        raise InputError(f"{error}\nTo score other data, give --data.") from None
    stored = folder.read_json(run / folder.PROVENANCE)["data"]
    if provenance.fingerprint(prepared.contents) != stored:
        raise InputError(
            f"The data has changed since {run} was trained, so its held-out rows are not known. "
            "Give the rows to score as --data."
        )
    split = list(prepared.splits)[-1]
    if split == "train":
        raise InputError(f"{run} held out no rows. Give some as --data.")
    return split, prepared.splits[split]


def predict(
    run: Path, paths: Sequence[Path], format: str, file: TextIO, overrides: Sequence[str] = ()
) -> None:
    """Write a line for each item. All the inputs are read before the first is written."""
    trained = load_run(run, overrides)
    if trained.known.task not in ("classification", "regression"):
        advice = "burnjax generate" if trained.known.tokenizer else "store.load, in Python"
        raise InputError(f"{run} is neither a classifier nor a regression. Use {advice}.")
    section = trained.config.data
    inputs = [section.read_unlabelled(path, trained.known, trained.data_keys_set) for path in paths]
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


def _records(trained: Trained, inputs: Unlabelled) -> Iterator[Table]:
    size, origins = trained.config.train.batch_size, zip(*inputs.origins.values(), strict=True)
    for batch in data.DataLoader(inputs.dataset, size, workers=trained.config.data.workers):
        x = trained.known.inputs(batch[0] if isinstance(batch, tuple) else batch)
        padded = x[np.arange(min(size, len(inputs.dataset))) % len(x)]  # So it compiles once.
        outputs = np.asarray(_outputs(trained.model, padded), np.float64)[: len(x)]
        for row, answer in zip(outputs, _answers(outputs, trained.known), strict=True):
            origin = dict(zip(inputs.origins, next(origins), strict=True))
            if not (row < np.inf).all() or row.max() == -np.inf:
                raise InputError(
                    f"The model's output is not finite for {origin}. Check its values."
                )
            yield origin | answer


def _answers(outputs: Any, known: Preprocessing) -> Iterator[Table]:
    with np.errstate(invalid="ignore"):
        values = scipy.special.softmax(outputs, 1) if known.classes else None
    if values is None:
        for value in known.in_target_units(outputs, np.float64).tolist():
            yield {"prediction": value}
        return
    for shares in values:
        rounded = (float(f"{share:.7g}") for share in shares)  # All that float32 logits give.
        probabilities = dict(zip(known.classes, rounded, strict=True))
        yield {"prediction": known.classes[shares.argmax()], "probabilities": probabilities}


def _as_rows(records: Iterable[Table]) -> Iterator[Iterable[Any]]:
    for number, record in enumerate(records):
        shares = record.pop("probabilities", {})
        if isinstance(record["prediction"], list):
            record["prediction"], *rest = np.ravel(record["prediction"]).tolist()
            record |= {f"prediction_{at}": value for at, value in enumerate(rest, start=2)}
        record |= {f"probability_{name}": share for name, share in shares.items()}
        if number == 0:
            yield record.keys()
        yield record.values()


def generate(run: Path, prompt: str, tokens: int, seed: int, **sampling: Any) -> str:
    """Return the prompt and what the model writes after it."""
    trained = load_run(run)
    model: Any = trained.model
    if trained.known.tokenizer is None or not hasattr(model, "generate"):
        raise InputError(f"{run} is no GPT trained on text. For a classifier, use burnjax predict.")
    tokenizer = trained.known.text_tokenizer
    start = tokenizer.encode(prompt or "\n")
    if not len(start):
        raise InputError(f"The prompt {prompt!r} has no tokens. Give another as --prompt.")
    if unknown := tokenizer.count_unknown(start) * bool(prompt):
        _say([f"Tokens of the prompt that the model does not know: {unknown}."])
    try:
        drawn = model.generate(start[None], tokens, key=jax.random.key(seed), **sampling)
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None
    drawn = np.asarray(drawn[0])
    whole = tokenizer.decode(drawn[drawn < tokenizer.vocab_size])  # A model may have spare tokens.
    return prompt + whole.removeprefix(tokenizer.decode(start))


def _say(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
