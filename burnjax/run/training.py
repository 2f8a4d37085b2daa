"""`burnjax train`."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import optax

from burnjax import metrics, store, train
from burnjax.core import InputError, Module, backend
from burnjax.core.files import write_atomically
from burnjax.data import DataLoader
from burnjax.run import folder
from burnjax.run.config import RunConfig
from burnjax.run.curves import draw_curves
from burnjax.run.inputs import make_loaders
from burnjax.run.reading import Table, read_tables
from burnjax.train.history import figures_of, make_entry, write_history


def train_from_config(
    path: Path, overrides: Sequence[str] = (), out: Path | None = None, resume: bool = False
) -> Table:
    """Run a config, and return its summary. Nothing is written until all the input is checked."""
    source = f"{path} and --set" if overrides else str(path)
    config = RunConfig.from_tables(read_tables(path, overrides), source)
    if out is not None:
        folder.check_usable(out, resume)
    elif resume:
        raise InputError("--resume needs --out, to say which run to go on with.")

    loaders, preprocessing = make_loaders(
        config.data.load(), config.data.valid_fraction, config.train.batch_size, config.top.seed
    )
    model_config = config.model.config(
        input_shape=preprocessing.input_shape, d_output=len(preprocessing.classes)
    )
    resolved = config.resolved(model_config)
    if out is not None:
        folder.check_same_run(out, resolved)
        if (summary := folder.read_summary(out)).get("status") == "finished":
            print(f"The run in {out} has already finished.", file=sys.stderr)
            return summary
    model = config.model.build(model_config, jax.random.key(config.top.seed))
    steps = config.train.epochs * len(loaders["train"])
    optimizer = config.optimizer.build(config.schedule.init(config.optimizer.lr, steps))
    jax.eval_shape(optimizer.init, model.params())  # A group that matches nothing raises now.

    out = folder.create(out, path.stem)
    folder.write_json(out / folder.SUMMARY, {"status": "running"})  # First: it marks a run.
    folder.write_config(out, resolved)
    folder.write_json(out / folder.PREPROCESSING, dataclasses.asdict(preprocessing))
    sizes = ", ".join(f"{len(loader.dataset):,} {split}" for split, loader in loaders.items())
    print(
        f"Training {config.kinds['model']} ({model.num_params():,} parameters) on "
        f"{config.kinds['data']} ({sizes}) in {out}",
        file=sys.stderr,
    )
    try:
        with backend(config.top.backend):
            results = _fit_and_test(config, model, optimizer, loaders, out)
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        folder.write_json(out / folder.SUMMARY, {"status": status, "error": str(error) or None})
        raise
    return folder.write_json(out / folder.SUMMARY, {"status": "finished", **results})


def _fit_and_test(
    config: RunConfig,
    model: Module,
    optimizer: optax.GradientTransformation,
    loaders: dict[str, DataLoader],
    out: Path,
) -> Table:
    learner = train.Learner(
        train.classification,
        optimizer,
        metrics=[metrics.Accuracy()],
        directory=out,
        epochs=config.train.epochs,
        seed=config.top.seed,
        checkpoint_every=config.train.checkpoint_every,
    )
    result = learner.fit(model, loaders["train"], loaders.get("valid"), resume=True)
    store.save(result.model, out / folder.MODEL)
    history, last = list(result.history), result.history[-1]
    if "test" in loaders:
        figures = learner.evaluate(result.model, loaders["test"])
        history.append(make_entry(last["step"], last["epoch"], "test", figures))
        write_history(out, history)
    write_atomically(out / folder.CURVES, draw_curves(history))
    return {"steps": last["step"], **{entry["split"]: figures_of(entry) for entry in history}}
