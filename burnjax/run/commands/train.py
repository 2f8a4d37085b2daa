"""`burnjax train`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from burnjax import metrics, store, train
from burnjax._utils.files import write_atomically
from burnjax._utils.logging import is_first_process, logger
from burnjax.core import InputError, Module, backend
from burnjax.core.sharding import FSDP_AXIS, TENSOR_AXIS, is_spread
from burnjax.data import DataLoader
from burnjax.models._internal import origin_of
from burnjax.run import memory, migrations, plots, report, run_dir
from burnjax.run.cluster import Cluster
from burnjax.run.config.classes import with_class_options
from burnjax.run.config.loader import read_tables
from burnjax.run.config.objective import method_and_metrics, pads_batches
from burnjax.run.config.run_config import RunConfig
from burnjax.run.config.table_defaults import with_table_defaults
from burnjax.run.config.task_options import with_task_options
from burnjax.run.config.text_limit import with_text_limit
from burnjax.run.config.types import Toml
from burnjax.run.origin import refuse_linked_assets
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.run_writer import RunWriter
from burnjax.run.tasks import task_of
from burnjax.run.tasks.base import Setup
from burnjax.run.tasks.sequences import Generating
from burnjax.train._internal import (
    DeviceMesh,
    HistoryEntry,
    Objective,
    PureSteps,
    for_json,
    learner_from_options,
    locked,
    make_cpu_devices,
    make_entry,
    mesh_for,
    metrics_of,
    processes_agree,
    write_history,
)

_MAX_CLASSES_IN_A_PICTURE = 1000
_MAX_STEPS = 2**31 - 1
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
    tables, stored = read_tables(path, overrides), None
    if resume and out and run_dir.has_begun(out):
        tables = migrations.with_stored_defaults(tables, read_tables(out / run_dir.CONFIG))
        stored = run_dir.read_preprocessing(out)
    config = RunConfig.from_tables(tables, source, path.parent)
    if out is not None:
        run_dir.check_usable(out, resume)
        if resume:
            refuse_linked_assets(out, config.model.start.pretrained)
    elif resume or cluster:
        flag = "--resume" if resume else "A run in several processes"
        raise InputError(f"{flag} needs --out, to say which folder is the run's.")
    own_devices = config.train.devices_of_each(cluster.size if cluster else 1)
    make_cpu_devices(own_devices)
    if cluster:
        cluster.join(own_devices)
    mesh = mesh_for(config.train)

    prepared = config.data.prepare(
        dataclasses.replace(config.requirements(stored), devices=DeviceMesh(mesh).row_shards)
    )
    prepared = with_text_limit(config.model, config.model.normalized(prepared), stored)
    config = with_task_options(with_table_defaults(config, prepared), prepared.preprocessing)
    preprocessing, fingerprint = prepared.preprocessing, prepared.fingerprint()
    resolved = config.resolved(preprocessing)
    if out is not None:
        is_longer = run_dir.check_same_run(out, resolved, fingerprint)
        if not is_longer and (summary := run_dir.read_summary(out)).get("status") == "finished":
            logger.info(f"The run in {out} has already finished.")
            return summary
    targets = prepared.targets or {x: report.targets_of(y) for x, y in prepared.splits.items()}
    if stored is None:
        classes = len(preprocessing.classes)
        counts = report.class_counts(targets["train"], classes) if classes else ()
        preprocessing = preprocessing.replace(class_counts=counts)
    # A run keeps what it stored, whatever would be inferred today.
    preprocessing = with_class_options(stored or preprocessing, config.train)
    for note in (
        *prepared.notes,
        *report.class_notes(preprocessing),
        *report.positive_note(preprocessing),
    ):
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
    key = jax.random.key(config.top.seed)
    with (
        backend(config.top.backend),
        memory.noting_size(lambda: config.model.to_load_into(preprocessing, key)),
    ):
        splits = {FSDP_AXIS, TENSOR_AXIS} & {*mesh.axis_names}
        model = config.model.build(preprocessing, key, mesh if splits else None)
        run = _Run(config, preprocessing, model, loaders, targets)
        run.dry_run(mesh)
        if not processes_agree(
            [
                fingerprint.items or fingerprint.data,
                *map(resolved.get, ("model", "optimizer", "schedule")),
            ]
        ):
            raise InputError("The processes have different configs or data. Give each the same.")
        out = run_dir.create(out, path.stem)
        sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in prepared.splits.items())
        logger.info(
            f"Training {config.kinds['model']} ({run.model.num_params():,} parameters) on "
            f"{config.kinds['data']} ({sizes}) in {out}"
        )
        if not is_first_process():
            return run.fit_and_test(RunWriter(out, resolved, preprocessing, fingerprint))
        with locked(out) as check_held:
            writer = RunWriter(
                out, resolved, preprocessing, fingerprint, check_held, origin_of(model)
            )
            with writer.recording_failure():
                summary = run.fit_and_test(writer)
                return run_dir.write_json(writer.held() / run_dir.SUMMARY, summary)


@dataclasses.dataclass
class _Run:
    config: RunConfig
    preprocessing: Preprocessing
    model: Module
    loaders: dict[str, DataLoader]
    targets: Mapping[str, Any]  # Of each split, or None.

    def __post_init__(self) -> None:
        options, optimizer = self.config.train, self.config.optimizer
        steps = options.epochs * -(-len(self.loaders["train"]) // options.accumulate)
        steps = options.max_steps or steps
        if steps > _MAX_STEPS:
            raise InputError(
                f"train.epochs is {options.epochs:,}, which makes {steps:,} steps, but the limit "
                f"is {_MAX_STEPS:,}. Choose fewer epochs."
            )
        self._schedule = schedule = self.config.schedule.init(optimizer.lr, steps)
        built = optimizer.build(schedule)
        setup = Setup(options, self.model, lambda: self.model)
        self._method, chosen = method_and_metrics(self.preprocessing, setup, self.loaders["train"])
        self._objective = Objective(
            self._method.loss, built, chosen, schedule, rollout=self._method.rollout
        )

    def dry_run(self, mesh: Mesh) -> None:
        """Raise what would stop the run before its first step, so that it leaves no folder."""
        self._learner(self._objective)
        if self.config.train.validate_every and "valid" not in self.loaders:
            raise InputError("train.validate_every is set, but no rows are held out to validate.")
        steps = PureSteps(self._objective, self.config.train)
        state = jax.eval_shape(steps.init, self.model, 0)
        memory.check_fits(self.model, state, mesh)
        try:
            jax.eval_shape(self._schedule, state.step)
        except OverflowError:
            raise InputError(
                f"A number of steps in [schedule] is too large. The limit is {_MAX_STEPS:,}."
            ) from None

    def _learner(self, objective: Objective, writer: RunWriter | None = None) -> train.Learner:
        options, out = self.config.train, writer.folder if writer else Path()
        options = options.replace(pad_batches=pads_batches(options, self.model))
        callbacks = [train.TensorBoard(out / run_dir.TENSORBOARD)] if options.tensorboard else []
        begin = writer.begin if writer else None
        is_own = self.config.model.kind is not None  # A user's function may use its arrays again.
        seed = self.config.top.seed
        return learner_from_options(objective, options, out, seed, callbacks, begin, is_own)

    def fit_and_test(self, writer: RunWriter) -> Toml:
        self.loaders = self._method.with_facts(self.loaders)
        learner, valid = self._learner(self._objective, writer), self.loaders.get("valid")
        initial = None
        if valid is not None and (names := self._method.initial_metrics):
            logger.info("Validating the initial model, which is the baseline.")
            initial = {k: x for k, x in learner.evaluate(self.model, valid).items() if k in names}
        result = learner.fit(self.model, self.loaders["train"], valid, resume=True)
        history, split = list(result.history), list(self.loaders)[-1]
        entries = self._entries_of(result)
        scores = self._score(result.model, split, writer)
        counts = scores.pop(_PICTURED, None)
        if split == "test":
            history.append(make_entry(result.step, entries[-1]["epoch"], split, scores))
            entries.append(history[-1])
        if is_first_process():
            pictures = {run_dir.CURVES: plots.draw_history(history)}
            if counts is not None:
                classes = self.preprocessing.classes
                pictures[run_dir.CONFUSION] = plots.draw_confusion(counts, classes, split)
            write_history(writer.held(), history)
            for name, picture in pictures.items():
                write_atomically(writer.held() / name, picture)
        if is_first_process() or any(map(is_spread, jax.tree.leaves(result.model))):
            store.save(result.model, writer.held() / run_dir.MODEL)  # Right before its summary.
        by_split = {entry["split"]: metrics_of(entry) for entry in entries}
        if split != "train":
            task, rows = task_of(self.preprocessing), self.loaders[split].dataset
            model = result.model
            if isinstance(task, Generating):  # Each process generates by itself.
                model = DeviceMesh(mesh_for(self.config.train)).for_user(model)
            generated = task.generated_scores(model, rows, self.config.train)
            by_split |= {split: by_split.get(split, {}) | for_json(generated)} if generated else {}
        return {
            "status": "finished",
            "steps": result.history[-1]["step"],
            "model_step": result.step,
            **by_split,
            **report.against_baseline(
                self.preprocessing, self.targets, split, by_split.get(split, {}), initial
            ),
        }

    def _entries_of(self, result: train.Result[Module]) -> list[HistoryEntry]:
        """Without validation data, the best model is from just before its epoch's last update."""
        is_early = self.config.train.restores_best and "valid" not in self.loaders
        found = _entries_at(result.history, result.step + 1) if is_early else []
        return found or _entries_at(result.history, result.step)

    def _score(self, model: Module, split: str, writer: RunWriter) -> Toml:
        """One pass gives both the test's metrics and the counts for the confusion picture."""
        chosen, classes = list(self._objective.metrics), len(self.preprocessing.classes)
        predicts_classes = any(isinstance(x, metrics.Accuracy) and not x.multilabel for x in chosen)
        if predicts_classes and 0 < classes <= _MAX_CLASSES_IN_A_PICTURE:
            chosen.append(matrix := metrics.ConfusionMatrix(classes))
            matrix.name = _PICTURED
        elif split != "test":
            return {}
        objective = dataclasses.replace(self._objective, metrics=chosen)
        return self._learner(objective, writer).evaluate(model, self.loaders[split])


def _entries_at(history: Sequence[HistoryEntry], step: int) -> list[HistoryEntry]:
    return [entry for entry in history if entry["step"] == step and entry["split"] != "steps"]
