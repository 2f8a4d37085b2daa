"""The metrics of a run, as `metrics.jsonl` holds them, and early stopping by one of them."""

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnjax._utils.files import append, parse_errors, write_atomically

HistoryEntry = dict[str, Any]

METRICS_FILE = "metrics.jsonl"
LABELS = ("step", "epoch", "split")


def make_entry(step: int, epoch: int, split: str, metrics: Mapping[str, Any]) -> HistoryEntry:
    return {"step": step, "epoch": epoch, "split": split, **for_json(metrics)}


def for_json(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A metric that is not finite becomes None, since JSON cannot hold it."""

    def finite(value: Any) -> Any:
        if isinstance(value, list):
            return [finite(item) for item in value]
        return value if math.isfinite(value) else None

    return {name: finite(value) for name, value in metrics.items()}


def metrics_of(entry: HistoryEntry) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if name not in LABELS}


def scalar_metrics(entry: HistoryEntry) -> dict[str, float]:
    """Leave out the metrics that are tables, or missing."""
    return {name: value for name, value in metrics_of(entry).items() if isinstance(value, float)}


def write_history(directory: Path, history: Sequence[HistoryEntry]) -> None:
    write_atomically(directory / METRICS_FILE, "".join(map(_line, history)))


def read_history(directory: Path) -> list[HistoryEntry]:
    """A last line that a running or killed run has not finished is left out."""
    path = directory / METRICS_FILE
    with parse_errors(path, "a run's history"):
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]


def append_entry(directory: Path, entry: HistoryEntry) -> None:
    append(directory / METRICS_FILE, _line(entry))


def checksum_of(entries: Sequence[HistoryEntry], start: int = 0) -> int:
    return zlib.crc32("".join(map(_line, entries)).encode(), start)


def recover_history(directory: Path, length: int, checksum: int) -> list[HistoryEntry] | None:
    """Return the first `length` lines if they are as they were written, whatever follows them."""
    try:
        lines = (directory / METRICS_FILE).read_bytes().splitlines()[:length] if length else []
        history = [json.loads(line) for line in lines]
    except (FileNotFoundError, ValueError):
        return None
    return history if checksum_of(history) == checksum else None


def _line(entry: HistoryEntry) -> str:
    return f"{json.dumps(entry)}\n"


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Judges a history by one metric. It keeps no state, so a resume has none to lose."""

    split: str
    name: str
    higher_is_better: bool
    min_delta: float
    patience: int | None

    def best(self, history: Sequence[HistoryEntry]) -> HistoryEntry | None:
        best, sign = None, 1 if self.higher_is_better else -1
        for entry in history:
            if entry["split"] == self.split and (value := entry.get(self.name)) is not None:
                is_better = best is None or sign * (value - best[self.name]) > self.min_delta
                best = entry if is_better else best
        return best

    def best_step(self, history: Sequence[HistoryEntry]) -> int:
        best = self.best(history)
        return 0 if best is None else int(best["step"])

    def essentials(self, history: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        """Return the few entries from which the best step and the end of patience follow."""
        judged = [entry for entry in history if entry["split"] == self.split]
        best = self.best(judged)
        return [*([best] if best else []), *judged[-(self.patience or 1) :]]

    def is_out_of_patience(self, history: Sequence[HistoryEntry]) -> bool:
        step = self.best_step(history)
        waited = sum(entry["split"] == self.split and entry["step"] > step for entry in history)
        return self.patience is not None and waited >= self.patience
