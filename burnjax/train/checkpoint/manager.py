"""The checkpoint manager: who may write in a run's directory, and which checkpoints stay."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import filelock

from burnjax.core import InputError
from burnjax.train import divergence
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.distributed import DeviceMesh
from burnjax.train.early_stopping import Monitor
from burnjax.train.state import TrainState

CHECKPOINTS_FOLDER = "checkpoints"
_LOCK_FILE = ".lock"


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """The system frees the lock when its process dies. The thread that holds it may nest this."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory.resolve() / _LOCK_FILE, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{directory} is in use by a run that is still going. Stop that one, or choose "
            "another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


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
            self._resources.enter_context(locked(self.directory))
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

    def save(self, state: TrainState, position: Position) -> None:
        """Copy the state, and start to write it."""
        self.wait()  # Before copying, so that the host holds one copy at most.
        checkpoint = Checkpoint.take(state, position, self._mesh)
        if self.is_writer:
            ids = list(divergence.weights_of(state.model))
            self.writing = self._writer.submit(self._write, checkpoint, ids)

    def wait(self) -> None:
        """Finish the write under way, and raise its error if it has failed."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()

    def _write(self, checkpoint: Checkpoint, weight_ids: list[str]) -> None:
        position = checkpoint.position
        weights = {id: checkpoint.weight(id) for id in weight_ids}
        divergence.check_weights(weights, self._nonfinite_at_start, position.steps)
        path = self.path(position.steps)
        try:
            self.folder.mkdir(exist_ok=True)
            checkpoint.write(path)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {path}: {error.strerror}. The earlier ones are "
                "whole. Resume once that is mended.",
            ) from None
        for step in {*self.steps()} - self._kept(position):
            self.path(step).unlink()

    def _kept(self, position: Position) -> set[int]:
        newest = self.steps()[-self._max_to_keep :]
        pasts = ([entry for entry in position.history if entry["step"] <= at] for at in newest)
        epoch_start = [position.epoch_start] if self._keeps_epoch_start else []
        return {*newest, *map(self._monitor.best_step, pasts), *epoch_start}
