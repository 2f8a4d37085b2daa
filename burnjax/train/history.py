"""The figures of a run, as `metrics.jsonl` holds them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnjax.core.files import write_atomically

Entry = dict[str, Any]

METRICS_FILE = "metrics.jsonl"
LABELS = ("step", "epoch", "split")


def make_entry(step: int, epoch: int, split: str, figures: Mapping[str, float]) -> Entry:
    """A figure that is not finite becomes None, since JSON cannot hold it."""
    finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    return {"step": step, "epoch": epoch, "split": split, **finite}


def figures_of(entry: Entry) -> dict[str, float | None]:
    return {name: value for name, value in entry.items() if name not in LABELS}


def write_history(directory: Path, history: Sequence[Entry]) -> None:
    """Write the whole file anew, so that a resumed run neither loses nor doubles a line."""
    write_atomically(directory / METRICS_FILE, "".join(f"{json.dumps(each)}\n" for each in history))
