"""Listing a user's folder in the same order on every file system."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from burnjax.core import InputError

_MAX_NAMES_SHOWN = 3


def walk(folder: Path, skipped: list[Path], _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at any depth, following links. What is hidden or empty joins `skipped`."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: plain_name(entry.name))
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}.") from None
    real = folder.resolve()
    if not entries or real in _above:  # A link to a folder above would never end.
        skipped.append(folder)
        return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            skipped.append(path)
        elif path.is_dir():
            yield from walk(path, skipped, (*_above, real))
        else:
            yield path


def plain_name(name: str) -> str:
    """Undo the splitting of letters from their accents, which macOS does to file names."""
    return unicodedata.normalize("NFC", name)


def note_of(what: str, paths: Sequence[Path]) -> list[str]:
    """Return a line that counts `paths` and names the first few, or no line if there are none."""
    names = [str(path) for path in paths[:_MAX_NAMES_SHOWN]]
    rest = ", ..." if len(paths) > len(names) else ""
    return [f"{what} ({len(paths):,}): {', '.join(names)}{rest}"] if paths else []
