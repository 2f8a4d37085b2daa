"""The checkpoint manager: what a run writes in its directory, and which checkpoints stay."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from burnjax._utils.files import sync
from burnjax.train import divergence
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.checkpoint.lock import locked
from burnjax.train.checkpoint.shards import SHARD_SUFFIX, has_all_shards
from burnjax.train.distributed import DeviceMesh, processes_agree
from burnjax.train.history import METRICS_FILE, HistoryEntry, Monitor, append_entry
from burnjax.train.step.state import ArraysById, TrainState

CHECKPOINTS_FOLDER = "checkpoints"
_FILE = re.compile(rf"step-(\d{{10}})(?:{SHARD_SUFFIX})?\.safetensors")


def checkpoint_files(folder: Path) -> dict[int, list[Path]]:
    """Return each step's files, oldest first. A kill may have left a checkpoint only some."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    found: dict[int, list[Path]] = {}
    for match in filter(None, map(_FILE.fullmatch, sorted(names))):
        found.setdefault(int(match[1]), []).append(folder / match[0])
    return found


class CheckpointManager:
    """Every process calls each method. The first writes, in a thread, one checkpoint at a time.

    The others write only their shards of the state, if it is sharded.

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
        self._prune_when_all_have_written: Callable[[], None] | None = None
        self._check_held: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        if self.is_writer:
            self._check_held = self._resources.enter_context(locked(self.directory))
        self._resources.enter_context(self._writer)
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010}.safetensors"

    def files(self) -> dict[int, list[Path]]:
        return checkpoint_files(self.folder)

    def steps(self) -> list[int]:
        """Return those of the checkpoints that have all their files, oldest first."""
        files = self.files().items()
        return [step for step, paths in files if self.path(step) in paths and has_all_shards(paths)]

    def log(self, entry: HistoryEntry) -> None:
        if self.is_writer:
            self._check_held()
            append_entry(self.directory, entry)

    def save(
        self, state: TrainState, position: Position, before_update: ArraysById | None = None
    ) -> None:
        """Copy the state, and start to write it. `before_update` has a model's arrays."""
        self.wait()  # Before copying, so that the host holds one copy at most.
        stored = position.abridged(self._monitor.essentials(position.history))
        checkpoint = Checkpoint.take(state, stored, self._mesh, before_update)
        prune = functools.partial(self._prune, list(position.history), position.epoch_start)
        if checkpoint.sharded:
            self._prune_when_all_have_written = prune
        if self.is_writer or checkpoint.sharded:
            ids = list(divergence.weights_of(state.model))
            self.writing = self._writer.submit(self._write, checkpoint, ids, prune)

    def wait(self) -> None:
        """Finish the write under way, and raise its error if it has failed."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()
        prune, self._prune_when_all_have_written = self._prune_when_all_have_written, None
        if prune is not None and processes_agree("written") and self.is_writer:
            prune()

    def _write(
        self, checkpoint: Checkpoint, weight_ids: list[str], prune: Callable[[], None]
    ) -> None:
        position = checkpoint.position
        found = [id for id in weight_ids if not divergence.are_finite(checkpoint.own_weights(id))]
        divergence.check_weights(found, self._nonfinite_at_start, position.steps)
        path = self.path(position.steps)
        self._check_held()
        try:
            if position.history_length and self.is_writer:
                sync(self.directory / METRICS_FILE)  # The checkpoint relies on its lines.
            self.folder.mkdir(exist_ok=True)
            checkpoint.write(path, self._mesh)
        except OSError as error:
            self._check_held()
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {path}: {error.strerror}. The earlier ones are "
                "whole. Resume once that is mended.",
            ) from None
        if not checkpoint.sharded:
            prune()

    def _prune(self, history: Sequence[HistoryEntry], epoch_start: int) -> None:
        self._check_held()
        kept, newest = self._kept(history, epoch_start), max(self.steps(), default=0)
        for step, paths in self.files().items():
            if step < newest and step not in kept:  # Another process may have begun a newer one.
                for path in paths:
                    path.unlink()

    def _kept(self, history: Sequence[HistoryEntry], epoch_start: int) -> set[int]:
        newest = self.steps()[-self._max_to_keep :]
        pasts = ([entry for entry in history if entry["step"] <= at] for at in newest)
        bests = map(self._monitor.best_step, pasts)
        return {*newest, *bests, *([epoch_start] if self._keeps_epoch_start else [])}
