"""`burnjax evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import optax

from burnjax import train
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.run import plugins, report, run_dir, texts
from burnjax.run.config.objective import method_and_metrics, pads_batches
from burnjax.run.config.types import Toml
from burnjax.run.tasks import task_of
from burnjax.run.tasks.base import Setup
from burnjax.run.trained import Trained, load_run
from burnjax.train._internal import for_json


def evaluate(run: Path, path: Path | None, overrides: Sequence[str] = ()) -> Toml:
    """Score the data at `path`, or else the run's own test or validation split."""
    with plugins.run_folder_scope(overrides):  # Its data, loss and metrics may be code too.
        return _evaluate(run, path, overrides)


def _evaluate(run: Path, path: Path | None, overrides: Sequence[str]) -> Toml:
    trained = load_run(run, overrides)
    preprocessing, section, options = (
        trained.preprocessing,
        trained.config.data,
        trained.config.train,
    )
    if path is None:
        if any(override.lstrip().startswith("data.") for override in overrides):
            raise InputError("--set data.* says how to read --data, so it needs that too.")
        split, dataset = _held_out(run, trained)
    else:
        dataset, notes = section.read_labelled(path, preprocessing, trained.data_keys_set)
        for note in notes:
            logger.info(note)
    for note in report.positive_note(preprocessing):
        logger.info(note)
    loader = section.loader(dataset, preprocessing, options.batch_size)
    key = jax.random.key(trained.config.top.seed)
    setup = Setup(options, trained.model, lambda: trained.config.model.build(preprocessing, key))
    method, chosen = method_and_metrics(preprocessing, setup, loader)
    learner = train.Learner(
        method.loss,
        optax.identity(),
        metrics=chosen,
        rollout=method.rollout,
        seed=trained.config.top.seed,
        precision=options.precision,
        pad_batches=pads_batches(options, trained.model),
    )
    scores = learner.evaluate(trained.model, method.with_facts({"": loader})[""])
    scores |= task_of(preprocessing).generated_scores(trained.model, dataset, options)
    facts: Toml = {**({"split": split} if path is None else {}), "rows": len(dataset)}
    if count := texts.truncated(dataset, preprocessing).sum():
        facts["truncated"] = int(count)
    return facts | for_json(scores)


def _held_out(run: Path, trained: Trained) -> tuple[str, Any]:
    config = trained.config
    try:
        prepared = config.data.prepare(config.requirements(trained.preprocessing))
    except InputError as error:
        raise InputError(f"{error}\nTo score other data, give --data.") from None
    if not prepared.fingerprint().matches(run_dir.read_provenance(run)):
        raise InputError(
            f"The data has changed since {run} was trained, so its held-out rows are not known. "
            "Give the rows to score as --data."
        )
    split = list(prepared.splits)[-1]
    if split == "train":
        raise InputError(f"{run} held out no rows. Give some as --data.")
    return split, prepared.splits[split]
