"""The checkpoint manager: what a run writes in its directory, and which checkpoints stay."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from burnjax._utils.files import sync
from burnjax.core import Module
from burnjax.train import divergence
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.checkpoint.lock import locked
from burnjax.train.distributed import DeviceMesh
from burnjax.train.early_stopping import Monitor
from burnjax.train.history import METRICS_FILE, HistoryEntry, append_entry
from burnjax.train.state import TrainState

CHECKPOINTS_FOLDER = "checkpoints"


class CheckpointManager:
    """Every process calls each method. Only the first writes, in a thread, one file at a time.

    It keeps the `max_to_keep` newest checkpoints, and whatever a resume from one of them may need:
    the best by `monitor`, and with `keeps_epoch_start` the one that ended the last epoch.
    """

    def __init__(
        self,
        directory: Path,
        mesh: DeviceMesh,
        *,
        max_to_keep: int,
        monitor: Monitor,
        keeps_epoch_start: bool,
        nonfinite_at_start: Collection[str],
    ) -> None:
        self.directory, self.folder = directory, directory / CHECKPOINTS_FOLDER
        self.is_writer, self._mesh = mesh.is_first, mesh
        self._max_to_keep, self._monitor = max_to_keep, monitor
        self._keeps_epoch_start, self._nonfinite_at_start = keeps_epoch_start, nonfinite_at_start
        self._resources = contextlib.ExitStack()
        self._writer = ThreadPoolExecutor(1, "burnjax-checkpoint")
        self.writing: Future[None] | None = None

    def __enter__(self) -> Self:
        if self.is_writer:
            self._check_held = self._resources.enter_context(locked(self.directory))
        self._resources.enter_context(self._writer)
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010}.safetensors"

    def steps(self) -> list[int]:
        """Oldest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        found = (re.fullmatch(r"step-(\d{10})\.safetensors", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def log(self, entry: HistoryEntry) -> None:
        if self.is_writer:
            self._check_held()
            append_entry(self.directory, entry)

    def save(
        self, state: TrainState, position: Position, before_update: Module | None = None
    ) -> None:
        """Copy the state, and start to write it. `before_update` is a model on the host."""
        self.wait()  # Before copying, so that the host holds one copy at most.
        stored = position.abridged(self._monitor.essentials(position.history))
        checkpoint = Checkpoint.take(state, stored, self._mesh, before_update)
        if self.is_writer:
            ids, history = list(divergence.weights_of(state.model)), list(position.history)
            self.writing = self._writer.submit(self._write, checkpoint, ids, history)

    def wait(self) -> None:
        """Finish the write under way, and raise its error if it has failed."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()

    def _write(
        self, checkpoint: Checkpoint, weight_ids: list[str], history: list[HistoryEntry]
    ) -> None:
        position = checkpoint.position
        weights = {id: checkpoint.weight(id) for id in weight_ids}
        divergence.check_weights(weights, self._nonfinite_at_start, position.steps)
        path = self.path(position.steps)
        self._check_held()
        try:
            if history:
                sync(self.directory / METRICS_FILE)  # The checkpoint relies on its lines.
            self.folder.mkdir(exist_ok=True)
            checkpoint.write(path)
        except OSError as error:
            self._check_held()
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {path}: {error.strerror}. The earlier ones are "
                "whole. Resume once that is mended.",
            ) from None
        self._check_held()
        for step in {*self.steps()} - self._kept(history, position.epoch_start):
            self.path(step).unlink()

    def _kept(self, history: Sequence[HistoryEntry], epoch_start: int) -> set[int]:
        newest = self.steps()[-self._max_to_keep :]
        pasts = ([entry for entry in history if entry["step"] <= at] for at in newest)
        bests = map(self._monitor.best_step, pasts)
        return {*newest, *bests, *([epoch_start] if self._keeps_epoch_start else [])}
