"""Writing a file whole or not at all, and naming the file that a parser fails on."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from burnjax.core import InputError


def write_atomically(path: Path, *parts: bytes | memoryview | str) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            file.writelines(part.encode() if isinstance(part, str) else part for part in parts)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # Name the real file.
    finally:
        temporary.unlink(missing_ok=True)


def append(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # A full disk names none.


def remove_unfinished(folder: Path) -> None:
    """Remove what a killed `write_atomically` left behind."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        path.unlink()


def _sync_folder(folder: Path) -> None:
    """Make the new name outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def parse_errors(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser makes of a damaged file into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"Cannot read {path} as {what}: {reason.rstrip('.') or type(error).__name__:.300}. "
            "It may be damaged, cut short, or in another format."
        ) from None
