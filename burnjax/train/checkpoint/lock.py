"""The lock by which one run at a time writes in a directory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from burnjax.core import InputError

_LOCK_FILE = ".lock"


class DirectoryLostError(OSError):
    """The directory that a run locked is no longer at its path."""


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[Callable[[], None]]:
    """Yield a function to call before each write, which raises if the directory has been lost.

    The system frees the lock when its process dies. The thread that holds it may nest this.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory.resolve() / _LOCK_FILE
    try:
        lock = filelock.FileLock(path, timeout=0, is_singleton=True).acquire()
    except filelock.Timeout:
        raise InputError(
            f"{directory} is in use by a run that is still going. Stop that one, or choose "
            "another folder."
        ) from None
    with lock, path.open("rb") as held:  # While it is open, no new file gets its inode.

        def check_held() -> None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(os.fstat(held.fileno()), (directory / _LOCK_FILE).stat()):
                    return
            raise DirectoryLostError(
                f"{directory} was deleted, moved or replaced while this run was using it, so the "
                "run has stopped, and has left alone whatever is there now."
            )

        yield check_held
