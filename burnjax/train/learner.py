"""The Learner."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

import jax
import numpy as np
import optax

from burnjax._utils.logging import logger
from burnjax.core import InputError, Module
from burnjax.core.errors import suggest
from burnjax.core.sharding import with_auto_axes
from burnjax.data import DataLoader
from burnjax.metrics import Metric
from burnjax.train import divergence
from burnjax.train.batches.prefetch import Prefetcher, is_one_pass, is_padding_safe
from burnjax.train.callbacks import Callback
from burnjax.train.checkpoint.fingerprint import Fingerprint
from burnjax.train.checkpoint.manager import CheckpointManager
from burnjax.train.checkpoint.resume import (
    as_checkpointed,
    check_unused,
    first_position,
    resume_run,
)
from burnjax.train.display import choose_display
from burnjax.train.distributed import DeviceMesh, StopFlag
from burnjax.train.evaluation import evaluate
from burnjax.train.history import HistoryEntry, Monitor
from burnjax.train.loop import Loop
from burnjax.train.losses import ready_loss_name
from burnjax.train.mesh import make_cpu_devices, mesh_of_model, put
from burnjax.train.options import ComputePrecision, LearnerOptions, Sharding
from burnjax.train.output import LOSS, Loss
from burnjax.train.signals import noting_signals
from burnjax.train.step.compiled import CompiledSteps
from burnjax.train.step.objective import Objective, Optimizers, RolloutFn, TrainStep
from burnjax.train.step.state import TrainState

M = TypeVar("M", bound=Module)

# The ready losses' extras that may be monitored, and whether higher is better.
_RANKED_EXTRAS: dict[str | None, dict[str, bool]] = {
    "dpo": {"accuracy": True, "margin": True},
    "grpo": {"reward": True},
    "distillation": {"kl": False, "cross_entropy": False},
}


@dataclasses.dataclass(frozen=True)
class Result(Generic[M]):
    """What `fit` returns.

    Attributes:
        model: The last, or the best. It is sharded if the model that `fit` got was.
        history: The lines of `metrics.jsonl`: `step`, `epoch`, `split` and the metrics.
        step: The one after which `model` was taken.
        state: The `TrainState` after the last step, with the optimizer's state and the EMA.
    """

    model: M
    history: list[HistoryEntry]
    step: int
    state: TrainState | None = dataclasses.field(default=None, repr=False, compare=False)


class Learner:
    """The trainer: a loop with metrics, checkpoints, early stopping and several devices.

    Args:
        loss: `loss(model, batch)` runs inside `apply`, and returns a `train.Output`.
        optimizer: Any optax transformation. With `train_step`, also a dict of them, by the path of
            the submodule that each trains.
        metrics: Measured in training and in validation, besides the loss.
        directory: Receives `metrics.jsonl` and the checkpoints.
        seed: Feeds the layers that draw, such as dropout.
        schedule: The one that the optimizer has. It is only for reporting the learning rate.
        callbacks: Instances of `train.Callback`.
        progress: Whether to show a dashboard in a terminal, or plain lines elsewhere.
        train_step: A step of your own, `train_step(state, batch, key, update)`, which returns the
            new `TrainState` and the `Output` to log. `update` is a `train.Update`. `loss` then
            serves only to validate.
        rollout: `rollout(model, batch, key)` runs on the host, and turns each of the loader's
            batches into a list of batches for one step, as a `train.Rollout` does for GRPO.
        epochs: This and the keywords after it are the keys of a config's `[train]` table, which
            docs/config.md describes.

    >>> batches = [(np.ones((4, 1)), np.full(4, 2.0))]
    >>> learner = train.Learner(train.regression, optax.sgd(0.5), progress=False)
    >>> learner.fit(nn.Linear(bj.Param([[0.0]])), batches).model.weight.value.item()
    2.0
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizers,
        *,
        metrics: Sequence[Metric] = (),
        directory: str | PathLike[str] | None = None,
        seed: int = 0,
        schedule: optax.Schedule | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        train_step: TrainStep | None = None,
        rollout: RolloutFn | None = None,
        epochs: int = 1,
        max_steps: int | None = None,
        accumulate: int = 1,
        validate_every: int | None = None,
        log_every: int | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 2,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int | None = None,
        restore_best: bool | None = None,
        ema_decay: float | None = None,
        precision: ComputePrecision = "float32",
        activation_checkpointing: bool = False,
        mesh: Mapping[str, int] | None = None,
        devices: int | Literal["all"] | None = None,
        sharding: Sharding = "data",
        pad_batches: bool | None = None,
        deterministic: bool = False,
    ) -> None:
        given = locals()
        options = LearnerOptions.from_dict({key: given[key] for key in LearnerOptions.model_fields})
        objective = Objective(loss, optimizer, tuple(metrics), schedule, train_step, rollout)
        if options.checkpoint_every is not None and directory is None:
            raise ValueError("Learner got checkpoint_every, but no directory to save into.")
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
            raise ValueError(f"Learner got seed={seed!r}, but expected an int from 0 to 2**32 - 1.")
        if not all(isinstance(each, Callback) for each in callbacks):
            raise TypeError(f"Learner got {callbacks!r}, but expected train.Callback instances.")
        if objective.train_step is not None and (options.accumulate > 1 or options.pad_batches):
            raise ValueError(
                "Learner got a train_step, which takes each batch whole and unpadded, and so has "
                "no accumulate or pad_batches. To accumulate, use optax.MultiSteps."
            )
        make_cpu_devices(options.devices_of_each())
        self._options, self._seed, self._shows_progress = options, int(seed), progress
        self._directory = None if directory is None else Path(directory)
        self._objective, self._callbacks = objective, tuple(callbacks)
        self._begin: Callable[[int], None] | None = None
        self._higher_is_better = _direction(options.monitor, objective)
        self._consumes_model = False
        self._compiled: dict[Any, CompiledSteps] = {}

    def fit(
        self,
        model: M,
        train_loader: Iterable[Any],
        valid_loader: Iterable[Any] | None = None,
        *,
        resume: bool = False,
        strict: bool = True,
    ) -> Result[M]:
        """Train a copy of `model`, and return it in the mode that `model` is in.

        A loader is anything that yields its batches anew for each epoch, or an iterator, which may
        be endless. With `resume`, training goes on from the directory's newest checkpoint, if it
        has one. It is refused if the data, the loss, the optimizer or a hyperparameter of the
        model has changed, unless `strict` is false. LoRA adapters keep the run's `alpha`.
        """
        self._check_call(train_loader, valid_loader, resume)
        with DeviceMesh.choose(model, self._options).in_context():
            return self._fit(model, train_loader, valid_loader, resume, strict)

    def _fit(
        self,
        model: M,
        train_loader: Iterable[Any],
        valid_loader: Iterable[Any] | None,
        resume: bool,
        strict: bool,
    ) -> Result[M]:
        home = mesh_of_model(model)
        if resume and self._directory is not None:
            model = as_checkpointed(model, self._directory)
        options, steps, begin = self._options, self._steps_for(model), self._begin
        mesh, shows = steps.mesh, self._shows_progress and steps.mesh.is_first
        monitor = Monitor(
            "train" if valid_loader is None else "valid",
            options.monitor,
            self._higher_is_better,
            options.min_delta,
            options.patience,
        )
        state, pads = (
            steps.start(model, self._seed, consumes=self._consumes_model),
            self._pads(model),
        )
        nonfinite = divergence.nonfinite_weights(state.model, mesh)
        with contextlib.ExitStack() as stack:
            enter, valid_batches, checkpoints = stack.enter_context, None, None
            stop_flag = StopFlag(mesh, enter(noting_signals()))  # First, so that it ends last.
            saves = self._directory is not None
            prefetch = functools.partial(Prefetcher, mesh=mesh, pads=pads, is_raw=self._samples)
            train_batches = enter(prefetch(train_loader, checks_order=saves))
            if valid_loader is not None:
                valid_batches = enter(prefetch(valid_loader))
            if self._directory is not None:
                checkpoints = enter(
                    CheckpointManager(
                        self._directory,
                        mesh,
                        max_to_keep=options.keep_checkpoints,
                        monitor=monitor,
                        keeps_epoch_start=train_batches.checks_order,
                        nonfinite_at_start=nonfinite,
                    )
                )
            position = first_position(options, self._seed, train_batches)
            if checkpoints is not None:
                if not resume:
                    check_unused(checkpoints)
                fingerprint = None
                if begin is None:  # A run from a config compares its keys and data itself.
                    fingerprint = Fingerprint(steps, state, train_batches, valid_batches)
                    state = steps.start(model, self._seed)
                state, position = resume_run(
                    checkpoints, steps, train_batches, state, position, fingerprint, strict, begin
                )
            loop = Loop(
                steps=steps,
                monitor=monitor,
                checkpoints=checkpoints,
                callbacks=[*self._callbacks, *([choose_display(monitor)] if shows else [])],
                train_batches=train_batches,
                valid_batches=valid_batches,
                stop_flag=stop_flag,
                state=state,
                position=position,
                seed=self._seed,
            )
            trained, step = loop.run()
        divergence.check_weights(divergence.nonfinite_weights(trained, mesh), nonfinite, step)
        if shows and monitor.is_out_of_patience(position.history):
            what, best = f"{monitor.split} {monitor.name}", monitor.best_step(position.history)
            logger.info("Stopped early: the %s has not improved since step %s.", what, best)
        trained = trained if model.training else trained.valid()
        if home is None:
            trained = mesh.for_user(trained)
        elif with_auto_axes(home) == mesh.mesh:  # Its axes may be Explicit.
            trained = jax.tree.map(lambda x: put(x, x.sharding.update(mesh=home)), trained)
        return Result(cast(M, trained), position.history, step, loop.state)

    def evaluate(self, model: Module, loader: Iterable[Any]) -> dict[str, Any]:
        """Return the loss and the metrics of `model.valid()` over one pass of `loader`."""
        steps, pads = self._steps_for(model), self._pads(model)
        with steps.mesh.in_context():
            placed = steps.mesh.put_weights(model.train())  # As `fit` has it, to compile once.
            with Prefetcher(loader, steps.mesh, pads=pads, is_raw=self._samples) as batches:
                return evaluate(steps, placed, batches, self._seed)

    @property
    def _samples(self) -> bool:
        return self._objective.rollout is not None

    def _pads(self, model: Module) -> bool:
        is_whole = self._objective.train_step is not None or self._samples
        asked = False if is_whole else self._options.pad_batches
        return is_padding_safe(self._objective.loss, model) if asked is None else asked

    def _steps_for(self, model: Module) -> CompiledSteps:
        options = self._options
        mesh = DeviceMesh.choose(model, options)
        if (
            key := (mesh.replicated, *[x for x in mesh.specs.items() if x[1]])
        ) not in self._compiled:
            self._compiled[key] = CompiledSteps(self._objective, options, mesh, self._directory)
        return self._compiled[key]

    def _check_call(self, train_loader: Any, valid_loader: Any, resume: bool) -> None:
        options = self._options
        repeats = not is_one_pass(train_loader) if options.max_steps else options.epochs > 1
        if (repeats and is_one_pass(train_loader)) or (
            (repeats or options.validate_every) and is_one_pass(valid_loader)
        ):
            raise TypeError(
                "fit got an iterator, which lasts one epoch, but it needs several passes. "
                "Pass a data.DataLoader, a list, or another iterable that starts again."
            )
        if resume and self._directory is None:
            raise ValueError("fit got resume=True, but the Learner has no directory.")
        if options.validate_every and valid_loader is None:
            raise InputError("validate_every is set, but there is no validation data.")


def learner_from_options(
    objective: Objective,
    options: LearnerOptions,
    directory: Path,
    seed: int,
    callbacks: Sequence[Callback],
    begin: Callable[[int], None] | None,
    consumes_model: bool = False,
) -> Learner:
    """Return the Learner of a run from a config.

    `begin` gets the step to go on from, after every check and before any write. With
    `consumes_model`, `fit` deletes its model's arrays, so that the weights are held only once.
    """
    keys = {key: getattr(options, key) for key in LearnerOptions.model_fields}
    learner = Learner(
        **vars(objective), directory=directory, seed=seed, callbacks=callbacks, **keys
    )
    learner._begin, learner._consumes_model = begin, consumes_model
    return learner


def predictions(
    loss: Loss, model: Module, options: LearnerOptions, loaders: Iterable[DataLoader]
) -> list[list[Any]]:
    """Return those of `loss` for each loader's batches, unshuffled, as a Learner would run it."""
    mesh = DeviceMesh.choose(model, options)
    steps = CompiledSteps(Objective(loss, optax.identity(), (), None), options, mesh, None)
    placed, found = mesh.put_weights(model), []
    for loader in loaders:
        with Prefetcher(dataclasses.replace(loader, shuffle=False), mesh, pads=False) as batches:
            found.append(
                [mesh.to_host(steps.predict_step(placed, *x.for_step)) for x in batches.epoch()]
            )
    return found


def _direction(monitor: str, objective: Objective) -> bool:
    metrics = LOSS, *objective.metrics
    directions = {m.name: m.higher_is_better for m in metrics if m.higher_is_better is not None}
    directions |= _RANKED_EXTRAS.get(ready_loss_name(objective.loss), {})
    if monitor not in directions:
        raise InputError(
            f"monitor is {monitor!r}, but expected the loss, or a metric that sets "
            f"higher_is_better. {suggest(monitor, directions)}"
        )
    return directions[monitor]
