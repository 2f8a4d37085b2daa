"""A Learner's directory: who may write in it, and which checkpoints stay."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import filelock

from burnjax._utils.files import remove_unfinished
from burnjax.core import InputError
from burnjax.train.checkpoint.format import Checkpoint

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


class Checkpoints:
    """The `checkpoints` folder. A thread writes them, one at a time."""

    def __init__(self, directory: Path) -> None:
        self.folder = directory / CHECKPOINTS_FOLDER
        self._writer = ThreadPoolExecutor(1, "burnjax-checkpoint")
        self._writing: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010}.safetensors"

    def steps(self) -> list[int]:
        """Oldest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        found = (re.fullmatch(r"step-(\d{10})\.safetensors", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def set_aside(self, after: int) -> None:
        """Rename the checkpoints that a resume could not use, which are no longer the newest."""
        for step in self.steps():
            if step > after:
                self.path(step).replace(self.path(step).with_suffix(".unusable"))
        remove_unfinished(self.folder)

    def save(
        self,
        checkpoint: Checkpoint,
        check: Callable[[], None],
        kept: Callable[[list[int]], Collection[int]],
    ) -> None:
        """Start to write, if `check` passes. Only then are those removed that are not `kept`."""

        def write() -> None:
            check()
            path = self.path(checkpoint.position.steps)
            try:
                self.folder.mkdir(exist_ok=True)
                checkpoint.write(path)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"Cannot write the checkpoint {path}: {error.strerror}. The earlier ones are "
                    "whole. Resume once that is mended.",
                ) from None
            for step in {*self.steps()} - {*kept(self.steps())}:
                self.path(step).unlink()

        self.wait()
        self._writing = self._writer.submit(write)

    def poll(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()
