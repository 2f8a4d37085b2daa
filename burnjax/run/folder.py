"""A run's folder."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import tomli_w

from burnjax.core import InputError
from burnjax.core.files import write_atomically
from burnjax.run.config import differences
from burnjax.run.reading import Table, read_tables
from burnjax.train.directory import CHECKPOINTS_FOLDER
from burnjax.train.history import METRICS_FILE

FORMAT_VERSION = 1

CONFIG = "config.toml"
SUMMARY = "summary.json"
PREPROCESSING = "preprocessing.json"
MODEL = "model.safetensors"
CURVES = "curves.png"
_CONTENTS = (CONFIG, SUMMARY, PREPROCESSING, MODEL, CURVES, METRICS_FILE, CHECKPOINTS_FOLDER)

_MAY_CHANGE_ON_RESUME = ("train.checkpoint_every",)


def check_usable(folder: Path, resume: bool) -> None:
    """Refuse a folder in which a run would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but --out expects a folder.")
    found = [name for name in _CONTENTS if (folder / name).exists()]
    if found and SUMMARY not in found:
        raise InputError(
            f"{folder} holds {', '.join(found)}, which a run would overwrite, but no {SUMMARY} "
            "of a run to resume. Choose another --out."
        )
    if found and not resume:
        raise InputError(
            f"{folder} already holds a run. Add --resume to go on with it, or choose another --out."
        )


def check_same_run(folder: Path, resolved: Table) -> None:
    if not (folder / CONFIG).exists():
        return
    changes = [
        f"{key} was {old!r}, and is now {new!r}."
        for key, old, new in differences(read_tables(folder / CONFIG), resolved)
        if key not in _MAY_CHANGE_ON_RESUME
    ]
    if changes:
        advice = f"Resume with {folder / CONFIG}, or choose another --out."
        raise InputError(
            "\n  ".join([f"Cannot resume {folder} with another config:", *changes, advice])
        )


def create(folder: Path | None, name: str) -> Path:
    """Make `folder`, or else a new one under `runs/`."""
    try:
        if folder is None:
            return _create_new(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {error.filename}: {error.strerror}. Choose another --out."
        ) from None
    return folder


def _create_new(stem: str) -> Path:
    Path(stem).parent.mkdir(exist_ok=True)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    while True:
        folder = Path(stem + next(suffixes))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def write_config(folder: Path, resolved: Table) -> None:
    write_atomically(folder / CONFIG, tomli_w.dumps(resolved))


def write_json(path: Path, content: Table) -> Table:
    """Write `content` with the format's version, and return what was written."""
    versioned = {**content, "format_version": FORMAT_VERSION}
    write_atomically(path, json.dumps(versioned, indent=2) + "\n")
    return versioned


def read_summary(folder: Path) -> Table:
    """Return the run's summary, which is empty if the run has not begun."""
    path = folder / SUMMARY
    if not path.exists():
        return {}
    try:
        summary: Any = json.loads(path.read_bytes())
    except ValueError:
        summary = None
    if not isinstance(summary, dict) or summary.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} is not a summary of format version {FORMAT_VERSION}: it is damaged, or from "
            "another program or a later burnjax. Upgrade, or choose another --out."
        )
    return summary
