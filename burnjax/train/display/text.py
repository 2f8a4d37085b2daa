"""Progress as text: metrics, speeds and times, and plain lines of them for a pipe or a log."""

import datetime
import time
from collections.abc import Mapping

from burnjax._utils.logging import logger
from burnjax.train.callbacks import Callback, Progress
from burnjax.train.history import HistoryEntry, scalar_metrics

_SECONDS_BETWEEN_LINES = 30


class PlainLines(Callback):
    def on_start(self, progress: Progress) -> None:
        self._last_line = time.monotonic()
        if progress.step:
            self._log([f"Resuming after step {progress.step}."])

    def on_step(self, progress: Progress) -> None:
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            place = epoch_of(progress, progress.epoch)
            batch = f"batch {progress.batch}/{progress.batches or '?'}"
            batch = step_of(progress, progress.step) if progress.max_steps else batch
            pace = speed_and_memory(progress) + time_left(progress)
            self._log([place, batch, *named(progress.recent), *pace])

    def on_entry(self, progress: Progress, entry: HistoryEntry) -> None:
        place = epoch_of(progress, entry["epoch"]), step_of(progress, entry["step"]), entry["split"]
        pace = speed_and_memory(progress) + time_left(progress) if entry["split"] == "train" else []
        self._log([*place, *named(scalar_metrics(entry)), *pace])

    def _log(self, parts: list[str]) -> None:
        self._last_line = time.monotonic()
        logger.info("  ".join(parts))


def number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.3g}"


def named(metrics: Mapping[str, float]) -> list[str]:
    return [f"{name} {number(value)}" for name, value in metrics.items()]


def epoch_of(progress: Progress, epoch: int) -> str:
    return f"epoch {epoch}" if progress.max_steps else f"epoch {epoch}/{progress.epochs}"


def step_of(progress: Progress, step: int, style: str = "") -> str:
    return f"step {step:{style}}" + (f"/{progress.max_steps:{style}}" if progress.max_steps else "")


def speed_and_memory(progress: Progress) -> list[str]:
    memory, rate = f"{progress.memory_bytes / 1e6:,.0f} MB", progress.rows_per_second
    if tokens := progress.tokens_per_second:
        return [f"{tokens:,.0f} tokens/s", *[f"MFU {x:.1%}" for x in [progress.mfu] if x], memory]
    return [memory] if rate is None else [f"{rate:,.{0 if rate >= 100 else 1}f} rows/s", memory]


def time_left(progress: Progress) -> list[str]:
    seconds = progress.seconds_left
    return [f"{datetime.timedelta(seconds=round(seconds))} left"] if seconds else []
