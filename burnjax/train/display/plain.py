"""Progress as plain lines, for a pipe or a log file."""

import time

from burnjax._utils.logging import logger
from burnjax.train.callbacks import Callback, Progress
from burnjax.train.display.format import epoch_of, named, speed_and_memory, step_of, time_left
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
