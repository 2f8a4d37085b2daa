"""The Learner."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np
import optax

from burnjax.core import InputError, Module
from burnjax.core.errors import suggest
from burnjax.metrics import Metric
from burnjax.train.callbacks import Callback
from burnjax.train.checkpoint.format import Position
from burnjax.train.checkpoint.manager import Saver
from burnjax.train.display import choose_display
from burnjax.train.distributed import DeviceMesh, make_cpu_devices
from burnjax.train.early_stopping import Monitor
from burnjax.train.evaluation import evaluate
from burnjax.train.history import HistoryEntry
from burnjax.train.loop import Loop
from burnjax.train.options import (
    FREE_ON_RESUME,
    ComputePrecision,
    LearnerOptions,
    Sharding,
    StepOptions,
)
from burnjax.train.prefetch import Prefetcher
from burnjax.train.programs import Programs
from burnjax.train.scoring import Loss, Scorer
from burnjax.train.signals import noting_signals
from burnjax.train.step import Step

M = TypeVar("M", bound=Module)


@dataclasses.dataclass(frozen=True)
class Result(Generic[M]):
    """What `fit` returns."""

    model: M
    history: list[
        HistoryEntry
    ]  # The lines of `metrics.jsonl`: `step`, `epoch`, `split` and the figures.
    step: int  # The one after which `model` was taken: the last, or the best.


class Learner:
    """Trains a module with any optax optimizer.

    `loss(model, batch)` runs inside `apply` and returns a `train.Output`. Short batches are
    padded, which changes no loss, gradient, statistic or metric, and spares a compilation.
    `directory` receives `metrics.jsonl` and the checkpoints. `seed` feeds the layers that draw.
    `schedule`, the one that the optimizer has, is only for reporting the learning rate.

    The keywords from `epochs` on are the keys of a config's `[train]` table: see docs/config.md.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        *,
        metrics: Sequence[Metric] = (),
        directory: str | PathLike[str] | None = None,
        seed: int = 0,
        schedule: optax.Schedule | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        epochs: int = 1,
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
        devices: int | Literal["all"] | None = None,
        sharding: Sharding = "data",
    ) -> None:
        given = locals()
        options = LearnerOptions.from_dict({key: given[key] for key in LearnerOptions.model_fields})
        if checkpoint_every is not None and directory is None:
            raise ValueError("Learner got checkpoint_every, but no directory to save into.")
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
            raise ValueError(f"Learner got seed={seed!r}, but expected an int from 0 to 2**32 - 1.")
        if not all(isinstance(each, Callback) for each in callbacks):
            raise TypeError(f"Learner got {callbacks!r}, but expected train.Callback instances.")
        make_cpu_devices(devices)
        self._options, self._seed, self._shows_progress = options, int(seed), progress
        self._directory = None if directory is None else Path(directory)
        self._callbacks = tuple(callbacks)
        of_step = {name: given[name] for name in StepOptions.model_fields}
        step = Step(loss, optimizer, metrics=metrics, schedule=schedule, **of_step)
        scorer = Scorer(loss, metrics, options)
        self._higher_is_better = _direction(monitor, scorer.metrics)
        self._programs = functools.cache(functools.partial(Programs, step, scorer))

    def fit(
        self,
        model: M,
        train_loader: Iterable[Any],
        valid_loader: Iterable[Any] | None = None,
        *,
        resume: bool = False,
    ) -> Result[M]:
        """Train a copy of `model`, and return it in the mode that `model` is in.

        A loader is anything that yields its batches anew for each epoch. With `resume`, training
        goes on from the directory's newest checkpoint, if it has one.
        """
        self._check_call(train_loader, valid_loader, resume)
        options, programs = self._options, self._programs_for(model)
        mesh = programs.mesh
        train_feed = Prefetcher(train_loader, mesh, checks_order=self._directory is not None)
        valid_feed = None if valid_loader is None else Prefetcher(valid_loader, mesh)
        split = "train" if valid_feed is None else "valid"
        monitor = Monitor(
            split, options.monitor, self._higher_is_better, options.min_delta, options.patience
        )
        settings = options.model_dump(exclude={"epochs", *FREE_ON_RESUME}) | {"seed": self._seed}
        say = functools.partial(_say, mesh)
        saver = Saver(self._directory, options, monitor, mesh, say)
        shows = self._shows_progress and mesh.is_first

        with (
            train_feed,
            valid_feed or contextlib.nullcontext(),
            saver.opened(),
            noting_signals() as signal_received,
        ):
            loop = Loop(
                programs,
                options,
                monitor,
                saver,
                [*self._callbacks, *([choose_display(monitor)] if shows else [])],
                train_feed,
                valid_feed,
                signal_received,
                *saver.start(
                    programs.start(model, self._seed),
                    Position(settings | train_feed.settings()),
                    train_feed,
                    resume,
                ),
            )
            loop.run()
            trained, step = saver.final_model(loop.state, loop.position)
        if shows and monitor.is_out_of_patience(loop.position.history):
            best = monitor.best_step(loop.position.history)
            say(f"Stopped early: the {split} {monitor.name} has not improved since step {best}.")
        trained = mesh.for_user(trained if model.training else trained.valid())
        return Result(cast(M, trained), loop.position.history, step)

    def evaluate(self, model: Module, loader: Iterable[Any]) -> dict[str, Any]:
        """Return the loss and the metrics of `model.valid()` over one pass of `loader`."""
        programs = self._programs_for(model)
        placed = programs.mesh.put_weights(model.train())  # As `fit` has it, to compile once.
        with Prefetcher(loader, programs.mesh) as feed:
            return evaluate(programs, placed, feed)

    def _programs_for(self, model: Module) -> Programs:
        options = self._options
        return self._programs(DeviceMesh.choose(model, options.devices, options.sharding))

    def _check_call(self, train_loader: Any, valid_loader: Any, resume: bool) -> None:
        options = self._options
        if (options.epochs > 1 and isinstance(train_loader, Iterator)) or (
            (options.epochs > 1 or options.validate_every) and isinstance(valid_loader, Iterator)
        ):
            raise TypeError(
                "fit got an iterator, which lasts one epoch, but it needs several passes. "
                "Pass a data.DataLoader, a list, or another iterable that starts again."
            )
        if resume and self._directory is None:
            raise ValueError("fit got resume=True, but the Learner has no directory.")
        if options.validate_every and valid_loader is None:
            raise InputError("validate_every is set, but there is no validation data.")


def _direction(monitor: str, metrics: Sequence[Metric]) -> bool:
    directions = {m.name: m.higher_is_better for m in metrics if m.higher_is_better is not None}
    if monitor not in directions:
        raise InputError(
            f"monitor is {monitor!r}, but expected the loss, or a metric that sets "
            f"higher_is_better. {suggest(monitor, directions)}"
        )
    return directions[monitor]


def _say(mesh: DeviceMesh, line: str) -> None:
    if mesh.is_first:
        print(line, file=sys.stderr, flush=True)
