"""The training loop."""

import contextlib
import dataclasses
import math
import signal
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from burnjax.train import divergence
from burnjax.train.callbacks import Callback, Progress
from burnjax.train.checkpoint.format import Position
from burnjax.train.checkpoint.manager import Saver
from burnjax.train.distributed import Ballot
from burnjax.train.early_stopping import Monitor
from burnjax.train.evaluation import READING_LAG, evaluate
from burnjax.train.history import make_entry
from burnjax.train.options import LearnerOptions
from burnjax.train.prefetch import Batch, Prefetcher
from burnjax.train.programs import Programs
from burnjax.train.signals import Interrupted
from burnjax.train.step import GradAccumulator, StepReport, TrainState

_ASKED_TO_STOP = 1  # As a vote, it yields to the number of either signal.


class _Unread(NamedTuple):
    step: int
    epoch: int
    report: StepReport
    batches: list[Any]


@dataclasses.dataclass
class Loop:
    programs: Programs
    options: LearnerOptions
    monitor: Monitor
    saver: Saver
    callbacks: Sequence[Callback]
    train_feed: Prefetcher
    valid_feed: Prefetcher | None
    signal_received: Callable[[], int]
    state: TrainState
    position: Position

    def __post_init__(self) -> None:
        mesh, position = self.programs.mesh, self.position
        self._ballot, self._unread = Ballot(mesh), deque[_Unread]()
        self._stops = self._is_out_of_patience()
        self._zeros: GradAccumulator | None = None
        self._progress = Progress(
            self.state,
            position.history,
            self.options.epochs,
            self.train_feed.batches,
            position.steps,
            min(position.epochs + 1, self.options.epochs),
            position.batches,
            mesh.own_device,
        )

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                callback.on_start(self._progress)
                stack.callback(callback.on_end, self._progress)
            if self.position.owes_validation:
                self._validate_and_save()
            while self.position.epochs < self.options.epochs and not self._stops:
                self._train_epoch()

    def _is_out_of_patience(self) -> bool:
        return self.monitor.is_out_of_patience(self.position.history)

    def _train_epoch(self) -> None:
        group: list[Batch] = []
        first_step, position = self.position.steps, self.position
        with contextlib.closing(self.train_feed.epoch(position.epochs, position.batches)) as feed:
            for batch in feed:
                group.append(batch)
                is_complete = batch.is_last or len(group) == self.options.accumulate
                if report := self._take(batch, is_complete):
                    self._count_step(report, group)
                    self._after_step(batch.is_last)
                    group = []
                if self._stops:
                    return
        if position.steps == first_step:
            raise ValueError("The training loader gave no batch, but expected at least one.")

    def _take(self, batch: Batch, is_complete: bool) -> StepReport | None:
        programs, state = self.programs, self.state
        report: StepReport | None = None
        if self.options.accumulate == 1:
            self.state, report = programs.train(state, batch.arrays, batch.rows)
        else:
            pending = state.pending or self._zeros or programs.zero_pending(state.model)
            state = state.replace(pending=pending)
            self.state = programs.accumulate(state, batch.arrays, batch.rows)
            if is_complete:
                self.state, report, self._zeros = programs.update(self.state)
        return report

    def _count_step(self, report: StepReport, group: list[Batch]) -> None:
        position, progress = self.position, self._progress
        position.steps += 1
        position.batches += len(group)
        position.checksum = group[-1].checksum
        on_host = [batch.on_host for batch in group]
        self._unread.append(_Unread(position.steps, position.epoch, report, on_host))
        progress.state, progress.report = self.state, report
        progress.step, progress.epoch = position.steps, position.epoch
        progress.batch = position.batches
        self._read_reports(leaving=READING_LAG)
        progress._note_step(sum(batch.real_rows for batch in group), len(group))
        for callback in self.callbacks:
            callback.on_step(progress)

    def _after_step(self, ends_epoch: bool) -> None:
        self.saver.poll()
        vote = self._vote()
        self._stops = vote == _ASKED_TO_STOP
        validates = ends_epoch or self._stops or self._is_due(self.options.validate_every)
        if not (vote or validates or self._is_due(self.options.checkpoint_every)):
            return
        self._read_reports(leaving=0)  # No step is saved before it is known to be sound.
        if validates:
            self._finish_training_figures(ends_epoch)
        self.position.owes_validation = validates and self.valid_feed is not None
        if vote > _ASKED_TO_STOP:
            raise self._saved_interruption(vote)
        if validates:
            self._validate_and_save()
        else:
            self.saver.save(self.state, self.position)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.position.steps % every == 0

    def _vote(self) -> int:
        return self._ballot.cast(self.signal_received() or int(self._progress._wants_stop))

    def _finish_training_figures(self, ends_epoch: bool) -> None:
        position, figures = self.position, self.programs.step.figures(self.state)
        if "learning_rate" in self._progress.recent:
            figures["learning_rate"] = self._progress.recent["learning_rate"]
        self._add_entry(position.steps, position.epoch, "train", figures)
        if ends_epoch:
            position.epochs, position.batches, position.checksum = position.epoch, 0, 0
            position.epoch_start = position.steps
        self.state = self.programs.reset(self.state)

    def _validate_and_save(self) -> None:
        position = self.position
        if self.valid_feed is not None:
            model = self.state.averaged_model()
            figures = evaluate(self.programs, model, self.valid_feed, self._heed_signals)
            if not math.isfinite(figures["loss"]):
                what = f"The validation loss after step {position.steps} is {figures['loss']}."
                raise divergence.divergence(what)
            self._add_entry(position.steps, position.epoch, "valid", figures)
            self._progress._note_pause()
        position.owes_validation = False
        self.saver.save(self.state, position)
        self._stops = self._stops or self._is_out_of_patience() or self._heeds_callbacks()

    def _heeds_callbacks(self) -> bool:
        """Stop after the entry that made a callback ask for it, and not a step later."""
        self._vote()
        return self._vote() == _ASKED_TO_STOP

    def _heed_signals(self) -> None:
        if (vote := self._vote()) > _ASKED_TO_STOP:
            raise self._saved_interruption(vote)

    def _saved_interruption(self, number: int) -> Interrupted:
        self.saver.save(self.state, self.position)
        self.saver.wait()
        name, step = signal.Signals(number).name, self.position.steps
        return Interrupted(f"{name} stopped the run after step {step}.", number)

    def _read_reports(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            unread = self._unread.popleft()
            report = jax.device_get(unread.report)
            if not math.isfinite(report.loss) or report.faulty_param >= 0:
                raise self._fault(unread._replace(report=report))
            recent = {"loss": float(report.loss), "gradient_norm": float(report.gradient_norm)}
            if report.learning_rate is not None:
                recent["learning_rate"] = float(report.learning_rate)
            self._progress.recent = recent
            if self.options.log_every:
                self._log(unread, recent, float(report.weight))

    def _log(self, unread: _Unread, recent: dict[str, float], weight: float) -> None:
        norm = recent["gradient_norm"]  # Infinite in a step that loss scaling skipped.
        terms = recent["loss"] * weight, weight, *((norm, 1) if math.isfinite(norm) else (0, 0))
        sums = [total + term for total, term in zip(self.position.unlogged, terms, strict=True)]
        if unread.step % (self.options.log_every or 1) == 0:
            loss, norm = (total / (count or math.nan) for total, count in (sums[:2], sums[2:]))
            figures, sums = {**recent, "loss": loss, "gradient_norm": norm}, [0.0] * len(sums)
            self._add_entry(unread.step, unread.epoch, "steps", figures)
        self.position.unlogged = sums

    def _add_entry(self, step: int, epoch: int, split: str, figures: dict[str, Any]) -> None:
        entry = make_entry(step, epoch, split, figures)
        self.saver.add_entry(entry, self.state, self.position)
        self._progress.state = self.state
        for callback in self.callbacks:
            callback.on_entry(self._progress, entry)

    def _fault(self, unread: _Unread) -> divergence.DivergenceError:
        step, _, report, batches = unread
        model = self.state.model
        divergence.check_indices(self.programs.scorer.loss, model, batches, f"at step {step}")
        culprit = None if report.faulty_param < 0 else [*model.params()][report.faulty_param]
        if math.isfinite(report.loss):
            what = f"The gradient of {culprit!r} stopped being finite at step {step}."
        else:
            also = f", as did the gradient of {culprit!r}" if culprit else ""
            what = f"The loss stopped being finite at step {step}{also}."
        return divergence.divergence(what, batches)
