"""What a run keeps of itself: its history, its checkpoints and its best model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from burnjax._utils.files import remove_unfinished
from burnjax.core import InputError, Module
from burnjax.core.flatten import FlatModule
from burnjax.train import divergence
from burnjax.train.checkpoint.directory import Checkpoints, locked
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.checkpoint.resume import check_processes_agree, find_checkpoint
from burnjax.train.distributed import DeviceMesh
from burnjax.train.early_stopping import Monitor
from burnjax.train.history import METRICS_FILE, HistoryEntry, append_entry, write_history
from burnjax.train.options import LearnerOptions
from burnjax.train.prefetch import Prefetcher
from burnjax.train.step import TrainState


class Saver:
    """Every process calls each method. Only the first writes, and only if it has a directory."""

    def __init__(
        self,
        directory: Path | None,
        options: LearnerOptions,
        monitor: Monitor,
        mesh: DeviceMesh,
        say: Callable[[str], None],
    ) -> None:
        self._directory, self._options, self._monitor = directory, options, monitor
        self._mesh, self._say = mesh, say
        self._checkpoints = None if directory is None else Checkpoints(directory)
        self._own_directory = directory if mesh.is_first else None
        self._restores_best = options.restore_best
        if self._restores_best is None:
            self._restores_best = options.patience is not None
        self._best: Module | None = None
        self._nonfinite_at_start: list[str] = []
        self._keeps_epoch_start = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._own_directory is not None:
                stack.enter_context(locked(self._own_directory))
            if self._checkpoints is not None:
                stack.callback(self._checkpoints.close)
            yield

    def start(
        self, state: TrainState, position: Position, feed: Prefetcher, resume: bool
    ) -> tuple[TrainState, Position]:
        """Return where the run begins: at the given start, or at a checkpoint."""
        self._nonfinite_at_start = divergence.not_finite(self._mesh.to_host(_weights(state.model)))
        self._keeps_epoch_start = feed.checks_order
        if (checkpoints := self._checkpoints) is not None:
            directory = checkpoints.folder.parent
            if not resume and (checkpoints.steps() or (directory / METRICS_FILE).exists()):
                raise InputError(
                    f"{directory} already holds a run. Pass resume=True to go on with it, "
                    "or choose another directory."
                )
            if found := find_checkpoint(checkpoints, position.settings, feed, self._say):
                state, position = found.restore(state, self._mesh), found.position
        if self._mesh.processes > 1:
            check_processes_agree(position, self._options.epochs)
        if position.epoch > self._options.epochs:
            raise InputError(
                f"epochs is {self._options.epochs}, but the run in {self._directory} has reached "
                f"epoch {position.epoch}. A resume can only lengthen a run."
            )
        if checkpoints is not None and self._own_directory is not None:
            checkpoints.set_aside(after=position.steps)
            remove_unfinished(self._own_directory)
            if position.history or resume:
                write_history(self._own_directory, position.history)
        return state, position

    def add_entry(self, entry: HistoryEntry, state: TrainState, position: Position) -> None:
        position.history.append(entry)
        if self._own_directory is not None:
            append_entry(self._own_directory, entry)
        is_judged = self._restores_best and entry["split"] == self._monitor.split
        if is_judged and self._monitor.best(position.history) is entry:
            self._best = self._mesh.to_host(state.averaged_model())

    def save(self, state: TrainState, position: Position) -> None:
        if self._checkpoints is None:
            return
        self._checkpoints.wait()  # Before copying, so that the host holds one copy at most.
        checkpoint = Checkpoint.take(state, position, self._mesh)
        if self._own_directory is not None:
            weights = {id: checkpoint.arrays[f"model/{id}"] for id in _weights(state.model)}
            check = functools.partial(
                divergence.check_weights, weights, self._nonfinite_at_start, position.steps
            )
            kept = functools.partial(self._kept, checkpoint.position)
            self._checkpoints.save(checkpoint, check, kept)

    def poll(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.poll()

    def wait(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.wait()

    def _kept(self, position: Position, steps: list[int]) -> set[int]:
        """The newest, and whatever a resume from one of them may need."""
        newest = steps[-self._options.keep_checkpoints :]
        pasts = ([entry for entry in position.history if entry["step"] <= at] for at in newest)
        epoch_start = [position.epoch_start] if self._keeps_epoch_start else []
        return {*newest, *map(self._monitor.best_step, pasts), *epoch_start}

    def final_model(self, state: TrainState, position: Position) -> tuple[Module, int]:
        """Return the model that the run ends with, and its step."""
        self.wait()
        model, step = state.averaged_model(), position.steps
        best = self._monitor.best_step(position.history) if self._restores_best else 0
        if best and self._best is not None:
            model, step = self._mesh.put_weights(self._best), best
        elif best not in (0, step) and self._checkpoints is not None:
            try:
                found = Checkpoint.read(self._checkpoints.path(best))
                model, step = found.restore(state, self._mesh).averaged_model(), best
            except InputError as error:
                self._say(f"Ending with the last model, because the best is lost. {error}")
        divergence.check_weights(
            self._mesh.to_host(_weights(model)), self._nonfinite_at_start, step
        )
        return model, step


def _weights(model: Module) -> dict[str, Any]:
    return {leaf.id: leaf.array for leaf in FlatModule(model).variables()}
