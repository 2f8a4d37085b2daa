"""Watching a run, and stopping it."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence

import psutil

from burnjax.core.devices import Device
from burnjax.train.history import HistoryEntry
from burnjax.train.step import StepReport, TrainState

_STEPS_TIMED = 100


@dataclasses.dataclass
class Progress:
    """A run as it stands. The next step takes the buffers of `state`, so copy what you keep."""

    state: TrainState
    history: Sequence[HistoryEntry]
    epochs: int
    batches: int | None  # In an epoch, if the loader has a length.
    step: int
    epoch: int  # Counted from 1.
    batch: int  # Taken in this epoch.
    _device: Device | None
    report: StepReport | None = None  # Of this step. Reading it waits for the device.
    # The loss, gradient norm and learning rate of a step or two ago, which cost no wait.
    recent: dict[str, float] = dataclasses.field(default_factory=dict)
    _wants_stop: bool = False
    _paused: float = 0.0
    _times: deque[tuple[float, int, int]] = dataclasses.field(
        default_factory=lambda: deque(maxlen=_STEPS_TIMED)
    )

    def stop(self) -> None:
        """End the run as early stopping does: validate, save, and return from `fit`."""
        self._wants_stop = True

    @property
    def rows_per_second(self) -> float | None:
        return self._rates()[0]

    @property
    def seconds_left(self) -> float | None:
        """Of training, without the validations."""
        if self.batches is None or not (rate := self._rates()[1]):
            return None
        return ((self.epochs - self.epoch + 1) * self.batches - self.batch) / rate

    @property
    def memory_bytes(self) -> int:
        """In use on the first device, or on a CPU by the process."""
        stats = (self._device and self._device.memory_stats()) or {}
        return int(stats.get("bytes_in_use") or psutil.Process().memory_info().rss)

    def _note_step(self, rows: int, batches: int) -> None:
        self._times.append((time.monotonic() - self._paused, rows, batches))

    def _note_pause(self) -> None:
        """Leave the time since the last step out of the rates."""
        if self._times:
            self._paused = time.monotonic() - self._times[-1][0]

    def _rates(self) -> Sequence[float | None]:
        times = self._times.copy()  # The dashboard asks from another thread.
        if len(times) < 2 or (seconds := times[-1][0] - times.popleft()[0]) <= 0:
            return None, None
        return [sum(each[at] for each in times) / seconds for at in (1, 2)]


class Callback:
    """Override any of these. They run on the training thread, in every process."""

    def on_start(self, progress: Progress) -> None:
        """Before the first step, and after a resume has restored the state."""

    def on_step(self, progress: Progress) -> None:
        """After each update has been sent to the device."""

    def on_entry(self, progress: Progress, entry: HistoryEntry) -> None:
        """After each new line of the history."""

    def on_end(self, progress: Progress) -> None:
        """When `fit` ends, whether well or not."""
