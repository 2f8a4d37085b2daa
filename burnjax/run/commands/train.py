"""`burnjax train`."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from burnjax import metrics, store, train
from burnjax._utils.files import write_atomically
from burnjax.core import InputError, Module, backend
from burnjax.data import DataLoader
from burnjax.run import plots, provenance, run_dir, tasks
from burnjax.run.cluster import Cluster, barrier, is_first
from burnjax.run.config.loader import Toml, read_tables
from burnjax.run.config.run_config import RunConfig
from burnjax.run.preprocessing import Preprocessing
from burnjax.train.checkpoint.directory import locked
from burnjax.train.distributed import chosen_devices, make_cpu_devices
from burnjax.train.history import HistoryEntry, make_entry, metrics_of, write_history
from burnjax.train.options import LearnerOptions, StepOptions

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
            _say(f"The run in {out} has already finished.")
            return summary
    _say(*prepared.notes)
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
        barrier(json.dumps([fingerprint, *map(resolved.get, ("model", "optimizer", "schedule"))]))
        out = run_dir.create(out, path.stem)
        sizes = ", ".join(f"{len(loader.dataset):,} {split}" for split, loader in loaders.items())
        _say(
            f"Training {config.kinds['model']} ({run.model.num_params():,} parameters) on "
            f"{config.kinds['data']} ({sizes}) in {out}"
        )
        if not is_first():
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


def _say(*lines: str) -> None:
    for line in lines if is_first() else ():
        print(line, file=sys.stderr)


@dataclasses.dataclass
class _Run:
    config: RunConfig
    preprocessing: Preprocessing
    model: Module
    loaders: dict[str, DataLoader]

    def __post_init__(self) -> None:
        options, optimizer = self.config.train, self.config.optimizer
        steps = options.epochs * -(-len(self.loaders["train"]) // options.accumulate)
        self._schedule = self.config.schedule.init(optimizer.lr, steps)
        self._optimizer = optimizer.build(self._schedule)
        self._loss, self._metrics = tasks.choose(
            options, self.preprocessing, self.model, self.loaders["train"]
        )

    def dry_run(self) -> None:
        """Raise what would stop the run before its first step, so that it leaves no folder."""
        self._learner(Path(), self._metrics)
        if self.config.train.validate_every and "valid" not in self.loaders:
            raise InputError("train.validate_every is set, but no rows are held out to validate.")
        options = self.config.train.model_dump(include={*StepOptions.model_fields})
        jax.eval_shape(train.Step(self._loss, self._optimizer, **options).init, self.model)

    def _learner(self, out: Path, chosen: Sequence[metrics.Metric]) -> train.Learner:
        options = self.config.train
        return train.Learner(
            self._loss,
            self._optimizer,
            metrics=chosen,
            directory=out,
            seed=self.config.top.seed,
            schedule=self._schedule,
            callbacks=[train.TensorBoard(out / run_dir.TENSORBOARD)] if options.tensorboard else [],
            **options.model_dump(include={*LearnerOptions.model_fields}),
        )

    def fit_and_test(self, out: Path) -> Toml:
        result = self._learner(out, self._metrics).fit(
            self.model, self.loaders["train"], self.loaders.get("valid"), resume=True
        )
        history, split = list(result.history), list(self.loaders)[-1]
        scores = self._score(out, result.model, split)
        counts = scores.pop(_PICTURED, None)
        if split == "test":
            epoch = _entries_at(history, result.step)[-1]["epoch"]
            history.append(make_entry(result.step, epoch, split, scores))
        if is_first():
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
        """One pass gives both the test's figures and the counts for the confusion picture."""
        chosen, classes = list(self._metrics), len(self.preprocessing.classes)
        predicts_classes = any(isinstance(each, metrics.Accuracy) for each in chosen)
        if predicts_classes and 0 < classes <= _MAX_CLASSES_IN_A_PICTURE:
            chosen.append(matrix := metrics.ConfusionMatrix(classes))
            matrix.name = _PICTURED
        elif split != "test":
            return {}
        return self._learner(out, chosen).evaluate(model, self.loaders[split])


def _entries_at(history: Sequence[HistoryEntry], step: int) -> list[HistoryEntry]:
    return [entry for entry in history if entry["step"] == step and entry["split"] != "steps"]
