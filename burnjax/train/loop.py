"""The training loop, which runs on the host."""

import contextlib
import dataclasses
import math
import signal
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax

from burnjax._utils.logging import logger
from burnjax.core import Module
from burnjax.train import divergence
from burnjax.train.batches.prefetch import Batch, Prefetcher
from burnjax.train.callbacks import Callback, Progress, TimedStep
from burnjax.train.checkpoint.best_model import BestModel
from burnjax.train.checkpoint.format import Position
from burnjax.train.checkpoint.manager import CheckpointManager
from burnjax.train.distributed import StopFlag
from burnjax.train.evaluation import READING_LAG, evaluate
from burnjax.train.history import Monitor, make_entry
from burnjax.train.output import Measured, added, means_of
from burnjax.train.signals import Interrupted
from burnjax.train.step.compiled import CompiledSteps
from burnjax.train.step.state import GradAccumulator, StepReport, TrainState
from burnjax.train.throughput import TokenCounter

_STEPS_TIMED = 100


class _Unread(NamedTuple):
    step: int
    epoch: int
    report: StepReport
    batches: list[Any]
    parts: list[Measured]  # Each batch's, if the step accumulates.


@dataclasses.dataclass(kw_only=True)
class Loop:
    """Takes `state` and `position` to the end of the run. `position` holds its one step count."""

    steps: CompiledSteps
    monitor: Monitor
    checkpoints: CheckpointManager | None
    callbacks: Sequence[Callback]
    train_batches: Prefetcher
    valid_batches: Prefetcher | None
    stop_flag: StopFlag
    state: TrainState
    position: Position
    seed: int

    def __post_init__(self) -> None:
        self.options = self.steps.options
        self._best: BestModel | None = None
        if self.options.restores_best:
            step = self.monitor.best_step(self.position.history)
            is_custom = self.steps.objective.train_step is not None
            self._best = BestModel(self.monitor, self.steps.mesh, self.checkpoints, step, is_custom)
        self._may_save = True
        self._unread, self._parts = deque[_Unread](), list[Measured]()
        self._on_host: list[Any] = []  # The batches since the last update.
        self._stops = self.monitor.is_out_of_patience(self.position.history)
        self._zero_grads: GradAccumulator | None = None
        self._step_times = deque[TimedStep](maxlen=_STEPS_TIMED)
        self._counter, self._counts = TokenCounter(self.state.model), list[tuple[float, float]]()
        self._seconds_validating = 0.0
        self._progress = Progress(
            state=self.state,
            epochs=(epochs := self._expected_epochs()),
            max_steps=self.options.max_steps,
            batches=self.train_batches.batches,
            epoch=min(self.position.epochs + 1, epochs),
            batch=self.position.batches,
            _position=self.position,
            _stop_flag=self.stop_flag,
            _step_times=self._step_times,
            _mesh=self.steps.mesh,
        )

    def run(self) -> tuple[Module, int]:
        """Return the model that the run ends with, and its step."""
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                callback.on_start(self._progress)
                stack.callback(callback.on_end, self._progress)
            if self.position.owes_validation:
                self._validate_and_save()
            if self._is_at_max_steps() and not (self._stops or self._has_logged_this_step()):
                self._end_within_epoch()
            while self._has_epochs_left() and not (self._stops or self._is_at_max_steps()):
                self._train_epoch()
        if self.options.max_steps and not (self._stops or self._is_at_max_steps()):
            logger.warning(
                f"The training iterator ended after step {self.position.steps:,}, short of "
                f"max_steps={self.options.max_steps:,}. For several passes, use a loader that "
                "starts again."
            )
        if self.checkpoints is not None:
            self.checkpoints.wait()
        best = self._best.restore(self.state) if self._best else None
        return best or (self.state.averaged_model(), self.position.steps)

    def _expected_epochs(self) -> int:
        max_steps, batches = self.options.max_steps, self.train_batches.batches
        if max_steps is None:
            return self.options.epochs
        if not batches:
            return self.position.epochs + 1
        return math.ceil(max_steps / math.ceil(batches / self.options.accumulate))

    def _has_epochs_left(self) -> bool:
        if self.options.max_steps is None:
            return self.position.epochs < self.options.epochs
        return not (self.train_batches.is_one_pass and self.position.epochs)

    def _is_at_max_steps(self) -> bool:
        return self.position.steps == self.options.max_steps

    def _has_logged_this_step(self) -> bool:
        return not self.position.batches or self._is_due(self.options.validate_every)

    def _train_epoch(self) -> None:
        group: list[Batch] = []
        first_step, position = self.position.steps, self.position
        epoch = self.train_batches.epoch(position.epochs, position.batches)
        with contextlib.closing(epoch):
            for batch in epoch:
                group.append(batch)
                is_complete = batch.is_last or len(group) == self.options.accumulate
                if report := self._train_on(batch, is_complete):
                    self._count_step(report, group)
                    self._after_step(batch.is_last)
                    group = []
                if self._stops or self._is_at_max_steps():
                    return
        if position.steps == first_step:
            raise ValueError("The training loader gave no batch, but expected at least one.")

    def _train_on(self, batch: Batch, is_complete: bool) -> StepReport | None:
        steps = self.steps
        report: StepReport | None = None
        if batch.is_last and self._best:
            self._best.before_last_update(self.state)
        if self.options.accumulate == 1 and not self.train_batches.is_raw:
            self._note(batch)
            self.state, whole = steps.train_step(self.state, *batch.for_step)
            return cast(StepReport, whole)
        for each in self._rolled_out(batch) if self.train_batches.is_raw else [batch]:
            pending = self.state.pending or self._zero_grads or steps.zero_grads(self.state)
            state = self.state.replace(pending=pending)
            self.state, part = steps.accumulate_step(state, *each.for_step)
            self._parts.append(part)
            self._note(each)
        if is_complete:
            self.state, report, self._zero_grads = steps.update_step(self.state)
        return report

    def _note(self, batch: Batch) -> None:
        self._on_host.append(batch.on_host)
        self._counts.append(self._counter.of(batch.on_host, batch.real_rows))

    def _rolled_out(self, batch: Batch) -> list[Batch]:
        """Its key depends only on how far the run is, so a resume samples the same."""
        self._read_reports(leaving=0)  # Weights that have diverged could not sample.
        place = 1 + self.position.steps, len(self._parts)
        made = self.steps.rollout(self.state.model, batch.on_host, self.seed, *place)
        return [self.train_batches.placed(each) for each in made]

    def _count_step(self, report: StepReport, group: list[Batch]) -> None:
        position, progress = self.position, self._progress
        position.steps += 1
        position.batches += len(group)
        position.checksum, position.loader_state = group[-1].checksum, group[-1].loader_state
        progress.state, progress.report = self.state, report
        progress.epoch, progress.batch = position.epochs + 1, position.batches
        progress.epochs = max(progress.epochs, progress.epoch)
        on_host, parts, self._on_host, self._parts = self._on_host, self._parts, [], []
        self._unread.append(_Unread(position.steps, progress.epoch, report, on_host, parts))
        self._read_reports(leaving=READING_LAG)
        rows = sum(batch.real_rows for batch in group)
        (tokens, flops), self._counts = map(sum, zip(*self._counts, strict=True)), []
        end = time.monotonic() - self._seconds_validating
        self._step_times.append(TimedStep(end, rows, len(group), tokens, flops))
        for callback in self.callbacks:
            callback.on_step(progress)

    def _after_step(self, ends_epoch: bool) -> None:
        writing = self.checkpoints and self.checkpoints.writing
        if writing and writing.done():
            writing.result()  # A write that has failed ends the run now.
        stop = self.stop_flag.all_reduce()
        self._stops = stop.is_requested and not stop.signal
        validates = ends_epoch or self._is_due(self.options.validate_every)
        ends = self._stops or self._is_at_max_steps()
        if not (stop.signal or ends or validates or self._is_due(self.options.checkpoint_every)):
            return
        self._read_reports(leaving=0)  # No step is saved before it is known to be sound.
        if validates:
            self._log_training_metrics(ends_epoch)
        self.position.owes_validation = validates and self.valid_batches is not None
        if stop.signal:
            raise self._saved_interruption(stop.signal)
        if validates:
            self._validate_and_save()
            return
        self._save()
        if ends:
            self._end_within_epoch()

    def _end_within_epoch(self) -> None:
        self._may_save = False  # A longer run has no entries here, so a resume drops them.
        self._log_training_metrics(ends_epoch=False)
        self._validate_and_save()

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.position.steps % every == 0

    def _log_training_metrics(self, ends_epoch: bool) -> None:
        position, measured = self.position, self.steps.pure.step_metrics
        metrics = self.state.totals.compute(measured) | means_of(position.extras)
        position.extras = {}
        if position.learning_rate is not None:
            metrics["learning_rate"] = position.learning_rate
        self._add_entry(position.steps, position.epoch, "train", metrics)
        if ends_epoch:
            position.epochs, position.batches, position.checksum = position.epoch, 0, 0
            position.epoch_start, position.loader_state = position.steps, None
        self.state = self.state.replace(totals=self.steps.zero_totals(measured))

    def _validate_and_save(self) -> None:
        position, started = self.position, time.monotonic()
        if self.valid_batches is not None:
            model = self.state.averaged_model()
            metrics = evaluate(
                self.steps, model, self.valid_batches, self.seed, self._check_signals
            )
            if not math.isfinite(metrics["loss"]):
                what = f"The validation loss after step {position.steps} is {metrics['loss']}."
                raise divergence.divergence(what)
            self._add_entry(position.steps, position.epoch, "valid", metrics)
            self._seconds_validating += time.monotonic() - started
        position.owes_validation = False
        self._save()
        self._stops = self._stops or self.monitor.is_out_of_patience(position.history)
        if not self._stops:
            # Stop after the entry that made a callback ask for it, and not a step later.
            stop = self.stop_flag.all_reduce(wait=True)
            self._stops = stop.is_requested and not stop.signal

    def _save(self) -> None:
        if self.checkpoints is not None and self._may_save:
            best = self._best.to_save_at(self.position.steps) if self._best else None
            self.checkpoints.save(self.state, self.position, best)

    def _check_signals(self) -> None:
        if number := self.stop_flag.all_reduce().signal:
            raise self._saved_interruption(number)

    def _saved_interruption(self, number: int) -> Interrupted:
        self._save()
        if self.checkpoints is not None:
            self.checkpoints.wait()
        name, step = signal.Signals(number).name, self.position.steps
        return Interrupted(f"{name} stopped the run after step {step}.", number)

    def _read_reports(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            unread = self._unread.popleft()
            report = jax.device_get(unread.report)
            for bad_index in (report.bad_index, *(part.bad_index for part in unread.parts)):
                divergence.check_reported_index(bad_index, f"at step {unread.step}")
            if not math.isfinite(report.loss) or report.faulty_param >= 0:
                loss, model = self.steps.objective.loss, self.state.model
                may_skip = self.state.loss_scale is not None
                divergence.explain(loss, model, unread.step, report, unread.batches, may_skip)
            recent = {"loss": float(report.loss), **self._count_extras(report, unread.parts)}
            recent["gradient_norm"] = float(report.gradient_norm)
            if report.learning_rate is not None:
                recent["learning_rate"] = self.position.learning_rate = float(report.learning_rate)
            self._progress.recent = recent
            if self.options.log_every:
                self._log_step(unread, recent, float(report.weight))

    def _count_extras(self, report: StepReport, parts: list[Measured]) -> dict[str, float]:
        """Add a step's to the sums, unless loss scaling skipped it, and return their means."""
        position, own = self.position, added({}, report.extras, report.weight)
        for part in parts if report.weight else ():
            own = added(own, part.extras, part.weight)
        position.extras = added(position.extras, means := means_of(own), report.weight)
        if self.options.log_every:
            position.unlogged_extras = added(position.unlogged_extras, means, report.weight)
        return means

    def _log_step(self, unread: _Unread, recent: dict[str, float], weight: float) -> None:
        loss, norm = recent["loss"], recent["gradient_norm"]
        was_skipped = not math.isfinite(loss + norm)
        terms = [0.0] * 4 if was_skipped else [loss * weight, weight, norm, 1]
        sums = [total + term for total, term in zip(self.position.unlogged, terms, strict=True)]
        if unread.step % (self.options.log_every or 1) == 0:
            loss, norm = (total / (count or math.nan) for total, count in (sums[:2], sums[2:]))
            metrics, sums = {**recent, "loss": loss, "gradient_norm": norm}, [0.0] * len(sums)
            extras, self.position.unlogged_extras = means_of(self.position.unlogged_extras), {}
            self._add_entry(unread.step, unread.epoch, "steps", metrics | extras)
        self.position.unlogged = sums

    def _add_entry(self, step: int, epoch: int, split: str, metrics: dict[str, Any]) -> None:
        entry = make_entry(step, epoch, split, metrics)
        self.position.add(entry)
        if self.checkpoints is not None:
            self.checkpoints.log(entry)
        if self._best and split == self.monitor.split:
            self._best.consider(self.position.history, self.state)
        self._progress.state = self.state
        for callback in self.callbacks:
            callback.on_entry(self._progress, entry)
