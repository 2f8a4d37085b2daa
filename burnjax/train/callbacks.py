"""Callbacks: watching a run, and stopping it."""

import dataclasses
from collections import deque
from collections.abc import Sequence

import psutil

from burnjax.core.devices import Device
from burnjax.train.checkpoint.format import Position
from burnjax.train.distributed import StopFlag
from burnjax.train.history import HistoryEntry
from burnjax.train.state import StepReport, TrainState


@dataclasses.dataclass
class Progress:
    """A live view of a run, which its callbacks get.

    Attributes:
        state: The next step takes its buffers, so copy what you keep.
        epochs: How many the run will have.
        batches: In an epoch, if the loader has a length.
        epoch: The latest step's, counted from 1.
        batch: How many that epoch has taken.
        report: That of the latest step. Reading it waits for the device.
        recent: The loss, gradient norm and learning rate of a step or two ago, which cost no wait.
    """

    state: TrainState
    epochs: int
    batches: int | None
    epoch: int
    batch: int
    _position: Position
    _stop_flag: StopFlag
    _step_times: deque[tuple[float, int, int]]  # When each ended, with its rows and its batches.
    _device: Device | None
    report: StepReport | None = None
    recent: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._position.steps

    @property
    def history(self) -> Sequence[HistoryEntry]:
        """The lines of `metrics.jsonl` so far."""
        return self._position.history

    def stop(self) -> None:
        """End the run as early stopping does: validate, save, and return from `fit`."""
        self._stop_flag.is_requested = True

    @property
    def rows_per_second(self) -> float | None:
        """The throughput of the latest steps, once there are two."""
        return self._rates()[0]

    @property
    def seconds_left(self) -> float | None:
        """An estimate for the rest of training, without the validations."""
        if self.batches is None or not (rate := self._rates()[1]):
            return None
        return ((self.epochs - self.epoch + 1) * self.batches - self.batch) / rate

    @property
    def memory_bytes(self) -> int:
        """In use on the first device, or on a CPU by the process."""
        stats = (self._device and self._device.memory_stats()) or {}
        return int(stats.get("bytes_in_use") or psutil.Process().memory_info().rss)

    def _rates(self) -> Sequence[float | None]:
        times = self._step_times.copy()  # The dashboard asks from another thread.
        if len(times) < 2 or (seconds := times[-1][0] - times.popleft()[0]) <= 0:
            return None, None
        return [sum(each[at] for each in times) / seconds for at in (1, 2)]


class Callback:
    """Hooks into `Learner.fit`. Override any. They run on the training thread, in every process."""

    def on_start(self, progress: Progress) -> None:
        """Before the first step, and after a resume has restored the state."""

    def on_step(self, progress: Progress) -> None:
        """After each update has been sent to the device."""

    def on_entry(self, progress: Progress, entry: HistoryEntry) -> None:
        """After each new line of the history."""

    def on_end(self, progress: Progress) -> None:
        """When `fit` ends, whether well or not."""
