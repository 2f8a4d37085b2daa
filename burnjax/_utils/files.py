"""Writing a file whole or not at all, and naming the file that a parser fails on."""

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from burnjax.core import InputError

Piece = bytes | memoryview


class UnsupportedError(ValueError):
    """A file is sound, but holds what its parser cannot read. The message is whole sentences."""


def cache_dir() -> Path:
    return Path(os.environ.get("BURNJAX_CACHE") or platformdirs.user_cache_dir("burnjax"))


def write_atomically(path: Path, *parts: Piece | str | Iterator[Piece]) -> None:
    """An iterator's pieces are written as they come, so that they need not be held at once."""
    with _replacing(path, path) as temporary, temporary.open("wb") as file:
        for part in parts:
            if isinstance(part, Iterator):
                file.writelines(part)
            else:
                file.write(part.encode() if isinstance(part, str) else part)


def move_with_companions(source: Path, path: Path) -> None:
    """Move a file to `path`, and the others of its folder beside it. All get one mode."""
    for file in [*(x for x in source.parent.iterdir() if x != source), source]:
        target = path if file == source else path.with_name(file.name)
        with _replacing(target, path) as temporary:
            # A link may lead to another file system, or to a device.
            move = shutil.move if temporary != target else shutil.copyfile
            move(file, temporary)


@contextlib.contextmanager
def _replacing(path: Path, like: Path) -> Iterator[Path]:
    """Yield a file to fill, which then replaces the one that `path` is, or links to.

    It gets the mode and the owner of `like`, or if there is no such file those of any new one.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        if (present := _status(path)) and not stat.S_ISREG(present.st_mode):
            yield path  # A device or a pipe must not be replaced.
            return
        old = _status(like)
        try:
            temporary.touch(0o600 if old else 0o666, exist_ok=False)
            wanted = old or temporary.stat()
            yield temporary
            sync(temporary)
            _set_permissions(temporary, wanted)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        _sync_folder(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # Name the real file.


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _set_permissions(path: Path, wanted: os.stat_result) -> None:
    """Only root may give a file away, and some file systems have neither owners nor modes."""
    for owner in (wanted.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, owner, wanted.st_gid)
    with contextlib.suppress(OSError):
        path.chmod(wanted.st_mode & 0o777)


def append(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # A full disk names none.


def sync(path: Path) -> None:
    """Make what was appended outlast a power cut."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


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


def max_expanded_bytes(path: Path) -> int:
    """Real data compresses a few times, whereas a hostile file can a thousand times."""
    return 64 * 2**20 + 50 * path.stat().st_size


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} expands past the limit of {max_expanded_bytes(path):,} bytes, which is 64 MiB "
        "and 50 times its size. If you trust it, store it without compression."
    )


@contextlib.contextmanager
def parse_errors(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser makes of a damaged file into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except UnsupportedError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    except MemoryError:  # No sign of damage, so no caller should pass over the file.
        raise MemoryError(f"Ran out of memory while reading {path}.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        raise InputError(
            f"Cannot read {path} as {what}: {_reason(error):.300}. "
            "It may be damaged, cut short, or in another format."
        ) from None


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, EOFError):
        return "it ends too soon"
    return str(error).rstrip(".") or type(error).__name__
