"""`burnjax train`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from burnjax import metrics, store, train
from burnjax._utils.files import write_atomically
from burnjax._utils.logging import is_first_process, logger
from burnjax.core import InputError, Module, backend
from burnjax.data import DataLoader
from burnjax.run import plots, provenance, run_dir
from burnjax.run.cluster import Cluster
from burnjax.run.config.loader import read_tables
from burnjax.run.config.objective import loss_and_metrics
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.types import Toml
from burnjax.run.preprocessing import Preprocessing
from burnjax.train._internal import (
    CompiledSteps,
    DeviceMesh,
    HistoryEntry,
    Objective,
    chosen_devices,
    learner_from_options,
    locked,
    make_cpu_devices,
    make_entry,
    metrics_of,
    processes_agree,
    write_history,
)

_MAX_CLASSES_IN_A_PICTURE = 1000
_PICTURED = "picture"  # The name of a confusion matrix apart from one that the config asks for.


def train_from_config(
    path: Path,
    overrides: Sequence[str] = (),
    out: Path | None = None,
    resume: bool = False,
    cluster: Cluster | None = None,
) -> Toml:
    """Run a config, and return its summary. Nothing is written until all the input is checked."""
    source = f"{path} and --set" if overrides else str(path)
    config = RunConfig.from_tables(read_tables(path, overrides), source, path.parent)
    if out is not None:
        run_dir.check_usable(out, resume)
    elif resume or cluster:
        flag = "--resume" if resume else "A run in several processes"
        raise InputError(f"{flag} needs --out, to say which folder is the run's.")
    make_cpu_devices(config.train.devices)
    if cluster:
        cluster.join()
    chosen_devices(config.train.devices)

    prepared = config.data.prepare(config.model.requirements(config.top.seed))
    preprocessing, fingerprint = prepared.preprocessing, provenance.fingerprint(prepared.contents)
    resolved = config.resolved(preprocessing)
    if out is not None:
        is_longer = run_dir.check_same_run(out, resolved, fingerprint)
        if not is_longer and (summary := run_dir.read_summary(out)).get("status") == "finished":
            logger.info(f"The run in {out} has already finished.")
            return summary
    for note in prepared.notes:
        logger.info(note)
    loaders = {
        split: config.data.loader(
            rows,
            preprocessing,
            config.train.batch_size,
            config.top.seed if split == "train" else None,
        )
        for split, rows in prepared.splits.items()
    }
    with backend(config.top.backend):
        run = _Run(
            config,
            preprocessing,
            config.model.build(preprocessing, jax.random.key(config.top.seed)),
            loaders,
        )
        run.dry_run()
        if not processes_agree(
            [fingerprint, *map(resolved.get, ("model", "optimizer", "schedule"))]
        ):
            raise InputError("The processes have different configs or data. Give each the same.")
        out = run_dir.create(out, path.stem)
        sizes = ", ".join(f"{len(loader.dataset):,} {split}" for split, loader in loaders.items())
        logger.info(
            f"Training {config.kinds['model']} ({run.model.num_params():,} parameters) on "
            f"{config.kinds['data']} ({sizes}) in {out}"
        )
        if not is_first_process():
            return run.fit_and_test(out)
        with locked(out):
            run_dir.begin(out, resolved, preprocessing, fingerprint)
            return _recording_failure(out, lambda: run.fit_and_test(out))


def _recording_failure(out: Path, run: Callable[[], Toml]) -> Toml:
    try:
        return run_dir.write_json(out / run_dir.SUMMARY, run())
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(OSError):  # A full disk must not hide the first error.
            run_dir.write_json(
                out / run_dir.SUMMARY, {"status": status, "error": str(error) or None}
            )
        raise


@dataclasses.dataclass
class _Run:
    config: RunConfig
    preprocessing: Preprocessing
    model: Module
    loaders: dict[str, DataLoader]

    def __post_init__(self) -> None:
        options, optimizer = self.config.train, self.config.optimizer
        steps = options.epochs * -(-len(self.loaders["train"]) // options.accumulate)
        schedule = self.config.schedule.init(optimizer.lr, steps)
        built = optimizer.build(schedule)
        loss, chosen = loss_and_metrics(
            options, self.preprocessing, self.model, self.loaders["train"]
        )
        self._objective = Objective(loss, built, chosen, schedule)

    def dry_run(self) -> None:
        """Raise what would stop the run before its first step, so that it leaves no folder."""
        self._learner(Path(), self._objective)
        if self.config.train.validate_every and "valid" not in self.loaders:
            raise InputError("train.validate_every is set, but no rows are held out to validate.")
        jax.eval_shape(
            CompiledSteps(self._objective, self.config.train, DeviceMesh([])).init, self.model
        )

    def _learner(self, out: Path, objective: Objective) -> train.Learner:
        options = self.config.train
        callbacks = [train.TensorBoard(out / run_dir.TENSORBOARD)] if options.tensorboard else []
        return learner_from_options(objective, options, out, self.config.top.seed, callbacks)

    def fit_and_test(self, out: Path) -> Toml:
        result = self._learner(out, self._objective).fit(
            self.model, self.loaders["train"], self.loaders.get("valid"), resume=True
        )
        history, split = list(result.history), list(self.loaders)[-1]
        scores = self._score(out, result.model, split)
        counts = scores.pop(_PICTURED, None)
        if split == "test":
            epoch = _entries_at(history, result.step)[-1]["epoch"]
            history.append(make_entry(result.step, epoch, split, scores))
        if is_first_process():
            store.save(result.model, out / run_dir.MODEL)
            write_history(out, history)
            write_atomically(out / run_dir.CURVES, plots.draw_history(history))
            if counts is not None:
                picture = plots.draw_confusion(counts, self.preprocessing.classes, split)
                write_atomically(out / run_dir.CONFUSION, picture)
        return {
            "status": "finished",
            "steps": result.history[-1]["step"],
            "model_step": result.step,
            **{entry["split"]: metrics_of(entry) for entry in _entries_at(history, result.step)},
        }

    def _score(self, out: Path, model: Module, split: str) -> Toml:
        """One pass gives both the test's metrics and the counts for the confusion picture."""
        chosen, classes = list(self._objective.metrics), len(self.preprocessing.classes)
        predicts_classes = any(isinstance(each, metrics.Accuracy) for each in chosen)
        if predicts_classes and 0 < classes <= _MAX_CLASSES_IN_A_PICTURE:
            chosen.append(matrix := metrics.ConfusionMatrix(classes))
            matrix.name = _PICTURED
        elif split != "test":
            return {}
        objective = dataclasses.replace(self._objective, metrics=chosen)
        return self._learner(out, objective).evaluate(model, self.loaders[split])


def _entries_at(history: Sequence[HistoryEntry], step: int) -> list[HistoryEntry]:
    return [entry for entry in history if entry["step"] == step and entry["split"] != "steps"]
