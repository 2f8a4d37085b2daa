"""The training loop."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from burnjax.core import InputError, Module
from burnjax.core.devices import Device
from burnjax.metrics import Metric
from burnjax.train.batches import Feed
from burnjax.train.checkpoints import Position, list_checkpoints, load_checkpoint, save_checkpoint
from burnjax.train.history import LABELS, METRICS_FILE, Entry, make_entry, write_history
from burnjax.train.progress import Progress, Report
from burnjax.train.step import Loss, Steps, Totals, TrainState

M = TypeVar("M", bound=Module)
T = TypeVar("T")

# The host reads the loss this seldom, and this many steps late, so the device always has work.
_READ_EVERY = 8


class DivergenceError(RuntimeError):
    """The loss or a weight is no longer finite."""


@dataclasses.dataclass(frozen=True)
class Result(Generic[M]):
    model: M
    history: list[Entry]  # For each epoch and split: `step`, `epoch`, `split` and the figures.


class Learner:
    """Trains a module with any optax optimizer.

    `loss(model, batch)` runs inside `apply` and returns a `train.Output`. Short batches are
    padded, which changes no loss, gradient, statistic or metric, and spares a compilation.
    `directory` receives `metrics.jsonl`, and a checkpoint after each epoch and every
    `checkpoint_every` steps. `seed` feeds the layers that draw.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        *,
        metrics: Sequence[Metric] = (),
        directory: str | PathLike[str] | None = None,
        epochs: int = 1,
        seed: int = 0,
        checkpoint_every: int | None = None,
        progress: bool = True,
    ) -> None:
        _check_options(optimizer, metrics, epochs=epochs, checkpoint_every=checkpoint_every)
        if checkpoint_every is not None and directory is None:
            raise ValueError("Learner got checkpoint_every, but no directory to save into.")
        self._directory = None if directory is None else Path(directory)
        self._epochs, self._seed = epochs, seed
        self._checkpoint_every, self._shows_progress = checkpoint_every, progress
        self._steps = Steps(loss, optimizer, tuple(metrics))
        self._train_step = jax.jit(self._steps.train, donate_argnums=0)
        self._evaluate_step = jax.jit(self._steps.evaluate, donate_argnums=0)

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
        if self._epochs > 1 and any(
            isinstance(each, Iterator) for each in (train_loader, valid_loader)
        ):
            raise TypeError(
                f"fit got an iterator, which lasts one epoch, but epochs is {self._epochs}. "
                "Pass a data.DataLoader, a list, or another iterable that starts again."
            )
        device = _only_device(model)
        train_feed = Feed(train_loader, device)
        valid_feed = None if valid_loader is None else Feed(valid_loader, device)
        batches = len(train_loader) if isinstance(train_loader, Sized) else None
        progress = Progress(self._epochs, batches, self._shows_progress)
        state, position = self._start(model if model.training else model.train(), resume)
        if position.steps:
            progress.say(f"Resuming after step {position.steps}.")

        for number in range(position.epochs + 1, self._epochs + 1):
            with progress.epoch(number) as report:
                state = self._train_epoch(state, position, train_feed, report)
                _check_finite(state)
                splits = {"train": self._steps.figures(state.totals)}
                if valid_feed is not None:
                    splits["valid"] = self._evaluate(state.model, valid_feed)
            progress.finish_epoch(number, splits)
            position.history += [
                make_entry(position.steps, number, *each) for each in splits.items()
            ]
            position.epochs, position.batches = number, 0
            state = state.replace(totals=_own_copy(self._steps.zeros(), device))
            self._save(state, position)
        trained = cast(M, state.model)
        return Result(trained if model.training else trained.valid(), position.history)

    def evaluate(self, model: Module, loader: Iterable[Any]) -> dict[str, float]:
        """Return the loss and the metrics of `model.valid()` over one pass of `loader`."""
        return self._evaluate(model, Feed(loader, _only_device(model)))

    def _start(self, model: Module, resume: bool) -> tuple[TrainState, Position]:
        if not model.params():
            raise ValueError(
                f"This {type(model).__name__} has nothing to train. Give it float Params, or "
                "unfreeze some with require_grad."
            )
        state = _own_copy(self._steps.start(model, self._seed), _only_device(model))
        if self._directory is None:
            if resume:
                raise ValueError("fit got resume=True, but the Learner has no directory.")
            return state, Position()
        checkpoints = list_checkpoints(self._directory)
        if not resume and (checkpoints or (self._directory / METRICS_FILE).exists()):
            raise InputError(
                f"{self._directory} already holds a run. Pass resume=True to go on with it, "
                "or choose another directory."
            )
        if not checkpoints:
            return state, Position()
        state, position = load_checkpoint(checkpoints[-1], state)
        write_history(self._directory, position.history)
        return state, position

    def _train_epoch(
        self, state: TrainState, position: Position, feed: Feed, report: Report
    ) -> TrainState:
        shown_loss: float | None = None
        unread_loss: Array | None = None
        with contextlib.closing(feed.epoch(position.epochs, position.batches)) as batches:
            for batch, rows in batches:
                state, loss = self._train_step(state, batch, rows)
                position.steps += 1
                position.batches += 1
                if position.steps % _READ_EVERY == 0:
                    shown_loss = None if unread_loss is None else float(unread_loss)
                    unread_loss = loss
                    if shown_loss is not None and not math.isfinite(shown_loss):
                        _check_finite(state)
                if self._checkpoint_every and position.steps % self._checkpoint_every == 0:
                    _check_finite(state)
                    self._save(state, position)
                report(position.batches, shown_loss)
        if position.batches == 0:
            raise ValueError("The training loader gave no batch, but expected at least one.")
        return state

    def _evaluate(self, model: Module, feed: Feed) -> dict[str, float]:
        model, count = model.valid(), 0
        totals: Totals = _own_copy(self._steps.zeros(), _only_device(model))
        with contextlib.closing(feed.epoch()) as batches:
            for batch, rows in batches:
                totals = self._evaluate_step(totals, model, batch, rows)
                count += 1
        if count == 0:
            raise ValueError("The loader to evaluate on gave no batch, but expected at least one.")
        return self._steps.figures(totals)

    def _save(self, state: TrainState, position: Position) -> None:
        if self._directory is not None:
            self._directory.mkdir(parents=True, exist_ok=True)
            save_checkpoint(self._directory, state, position)
            write_history(self._directory, position.history)


def _only_device(model: Module) -> Device | None:
    devices = model.devices()
    return devices[0] if len(devices) == 1 else None


def _own_copy(tree: T, device: Device | None) -> T:
    """Copy what a step will consume, placed and typed as the step will return it."""
    copy: T = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tree)
    return copy if device is None else cast(T, jax.device_put(copy, device))


def _check_finite(state: TrainState) -> None:
    """Wait for the device, and raise if the run has diverged."""
    advice = "Lower the learning rate, and check the data for NaN and for labels out of range."
    if step := int(state.diverged_at):
        raise DivergenceError(f"The loss stopped being finite at step {step}. {advice}")
    for id, array in state.model.params().items():
        if np.isnan(np.asarray(array)).any():
            raise DivergenceError(f"{id!r} holds NaN after step {int(state.step)}. {advice}")


def _check_options(optimizer: object, metrics: Sequence[Metric], **counts: int | None) -> None:
    if not hasattr(optimizer, "update"):
        raise TypeError(
            f"Learner got the optimizer {optimizer!r}, but expected an optax transformation, "
            "such as optim.AdamWConfig().init(1e-3)."
        )
    names = ["loss", *LABELS]
    for metric in metrics:
        if not isinstance(metric, Metric) or metric.name in names:
            raise ValueError(
                f"Learner got the metric {metric!r}, but expected an instance, such as "
                f"metrics.Accuracy(), whose name is none of {', '.join(names)}."
            )
        names.append(metric.name)
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"Learner got {name}={count!r}, but expected an int of at least 1.")
