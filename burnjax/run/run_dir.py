"""A run's folder."""

import itertools
import json
import math
import time
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from burnjax._utils.files import parse_errors, write_atomically
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.run import migrations
from burnjax.run.config.loader import flattened, read_tables
from burnjax.run.config.types import Toml
from burnjax.run.plugins import is_plugin
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import DataFingerprint, environment
from burnjax.train._internal import (
    CHECKPOINTS_FOLDER,
    FREE_ON_RESUME,
    METRICS_FILE,
    changed_settings,
    refuse_changes,
)

FORMAT_VERSION = 1

CONFIG = "config.toml"
SUMMARY = "summary.json"
PREPROCESSING = "preprocessing.json"
MODEL = "model.safetensors"
CURVES = "curves.png"
CONFUSION = "confusion.png"
PROVENANCE = "provenance.json"
PRETRAINED = "pretrained"  # What the model came with, without its weights.
TENSORBOARD = "tensorboard"
_CONTENTS = (
    CONFIG,
    SUMMARY,
    PREPROCESSING,
    PROVENANCE,
    MODEL,
    PRETRAINED,
    CURVES,
    CONFUSION,
    METRICS_FILE,
    CHECKPOINTS_FOLDER,
)

_LAST_FINISHED = "last_finished"
_MAY_CHANGE_ON_RESUME = (
    *(f"train.{key}" for key in FREE_ON_RESUME),
    "train.tensorboard",
    "data.workers",
    "data.keep",
    "python_path",
)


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
    frozen = folder.glob(f"{CHECKPOINTS_FOLDER}/frozen*")
    refuse_links([*(folder / x for x in _CONTENTS if x != CHECKPOINTS_FOLDER), *frozen])


def refuse_links(paths: Iterable[Path]) -> None:
    """A write follows a link, which in someone else's folder may lead to any file."""
    for path in paths:
        if path.is_symlink():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which writing it would overwrite. Delete "
                "the link, or replace it with a copy."
            )


def holds_run(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() and (folder / CONFIG).is_file()


def check_same_run(folder: Path, resolved: Toml, fingerprint: DataFingerprint) -> bool:
    """Refuse a resume that changes the run. Return whether it makes the run longer."""
    if not (folder / CONFIG).exists():
        return False
    # Both sides, since a file cannot tell a key that is None from one that is absent.
    both = read_tables(folder / CONFIG), resolved
    old, new = (flattened(migrations.with_new_keys(tables)) for tables in both)
    for each in (old, new):
        if is_plugin(family := each.get("model.family")):  # Its module may have moved.
            each["model.family"] = str(family).partition(":")[2]
    if "model.revision" not in old:  # Earlier releases recorded no commit.
        new.pop("model.revision", None)
    length = "train.max_steps" if "train.max_steps" in new else "train.epochs"
    is_longer: bool = new[length] > old.get(length, math.inf)
    free = (*_MAY_CHANGE_ON_RESUME, *[length] * is_longer)
    fixed = (
        {key: x for key, x in each.items() if not {key, key.rpartition(".")[0]} & {*free}}
        for each in (old, new)
    )
    changes = changed_settings(*fixed)
    if (folder / PROVENANCE).exists() and not fingerprint.matches(read_provenance(folder)):
        changes.append("The data is not what the run began with.")
    advice = f"Resume with {folder / CONFIG} and its data, or choose another --out."
    refuse_changes(folder, "another config", changes, advice)
    return is_longer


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


def begin(
    folder: Path, resolved: Toml, preprocessing: Preprocessing, fingerprint: DataFingerprint
) -> None:
    earlier = read_provenance(folder) if (folder / PROVENANCE).exists() else {}
    write_status(folder, {"status": "running"})  # First, since it marks a run.
    write_atomically(folder / CONFIG, tomli_w.dumps(resolved))
    if not has_begun(folder):
        stored = preprocessing.model_dump(mode="json", exclude_defaults=True)
        write_json(folder / PREPROCESSING, stored | {"version": migrations.PREPROCESSING_VERSION})
    environments = earlier.get("environments", [])
    if (now := environment()) not in environments[-1:]:
        before = (environments[-1] if environments else now)["cpu_kernels"]
        if before != now["cpu_kernels"]:
            logger.warning(
                "The run last had the CPU kernels %s, and now has %s. They round differently, so "
                "it will not end bit for bit as an unbroken run. BURNJAX_NATIVE=%s keeps them.",
                before,
                now["cpu_kernels"],
                "0" if before == "jnp" else before,
            )
        environments.append(now)
    hashes = {"data": fingerprint.data, "items": fingerprint.items or earlier.get("items")}
    checks = {**earlier.get("checks", {}), **fingerprint.checks}
    write_json(folder / PROVENANCE, hashes | {"checks": checks, "environments": environments})


def write_status(folder: Path, status: Toml) -> None:
    """Write the summary of an unfinished run. It keeps the results of a model that it has."""
    finished = last_finished(read_summary(folder))
    write_json(folder / SUMMARY, status | ({_LAST_FINISHED: finished} if finished else {}))


def last_finished(summary: Toml) -> Toml | None:
    """Return the results with which a run once finished, even if it has been lengthened since."""
    if summary.get("status") == "finished":
        return {key: x for key, x in summary.items() if key not in ("status", "format_version")}
    return summary.get(_LAST_FINISHED)


def read_preprocessing(folder: Path) -> Preprocessing:
    stored = read_json(folder / PREPROCESSING)
    environments = read_provenance(folder)["environments"] if has_begun(folder) else ()
    return Preprocessing.from_dict(migrations.preprocessing(stored, environments))


def read_provenance(folder: Path) -> Toml:
    return migrations.provenance(read_json(folder / PROVENANCE))


def has_begun(folder: Path) -> bool:
    """Whether `begin` once came to its end, so that the data is known to be the stored run's."""
    return (folder / PROVENANCE).exists() and (folder / PREPROCESSING).exists()


def write_json(path: Path, content: Toml) -> Toml:
    """Write `content` with the format's version, and return what was written."""
    versioned = {**content, "format_version": FORMAT_VERSION}
    write_atomically(path, json.dumps(versioned, indent=2) + "\n")
    return versioned


def read_json(path: Path) -> Toml:
    """Return what `write_json` was given."""
    with parse_errors(path, "a run's JSON"):
        content: Toml = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.pop("format_version", None) != FORMAT_VERSION:
        raise InputError(
            f"{path} is not of format version {FORMAT_VERSION}: it is damaged, or from another "
            "program or a later burnjax. Upgrade, or choose another folder."
        )
    return content


def read_summary(folder: Path) -> Toml:
    """Return the run's summary, which is empty if the run has not begun."""
    if not (folder / SUMMARY).exists():
        return {}
    return read_json(folder / SUMMARY) | {"format_version": FORMAT_VERSION}
