"""Callbacks: watching a run, and stopping it."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from burnjax.core import Module
from burnjax.train.checkpoint.format import Position
from burnjax.train.distributed import DeviceMesh, StopFlag
from burnjax.train.history import HistoryEntry
from burnjax.train.step.state import StepReport, TrainState
from burnjax.train.throughput import peak_flops


class TimedStep(NamedTuple):
    end: float
    rows: int
    batches: int
    tokens: float
    flops: float
    steps: int = 1


@dataclasses.dataclass
class Progress:
    """A live view of a run, which its callbacks get.

    Attributes:
        state: The next step takes its buffers, so copy what you keep.
        epochs: How many the run will have, as far as that is known.
        max_steps: How many steps it will have, if that is set.
        batches: In an epoch, if the loader has a length.
        epoch: The latest step's, counted from 1.
        batch: How many that epoch has taken.
        report: That of the latest step. Reading it waits for the device.
        recent: The loss, its extras, the gradient norm and the learning rate of a step or two ago,
            which cost no wait.
    """

    state: TrainState
    epochs: int
    batches: int | None
    epoch: int
    batch: int
    _position: Position
    _stop_flag: StopFlag
    _step_times: deque[TimedStep]
    _mesh: DeviceMesh
    max_steps: int | None = None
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

    def averaged_model(self) -> Module:
        """Return a copy of the model that validation sees: in eval mode, with its EMA if any.

        With several processes, each must call this.
        """
        return self._mesh.for_user(self.state.averaged_model().valid().fork())

    def stop(self) -> None:
        """End the run as early stopping does: validate, save, and return from `fit`."""
        self._stop_flag.is_requested = True

    @property
    def rows_per_second(self) -> float | None:
        """The throughput of the latest steps, once there are two, if the batches have rows."""
        return self._rate("rows")

    @property
    def tokens_per_second(self) -> float | None:
        """Likewise for a decoder, over all devices, without what an `attention_mask` hides."""
        return self._rate("tokens")

    @property
    def mfu(self) -> float | None:
        """Its model FLOPs utilization, from 0 to 1, if the devices' peak is known."""
        rate, peak = self._rate("flops"), peak_flops(self._mesh)
        return rate / peak if rate and peak else None

    @property
    def seconds_left(self) -> float | None:
        """An estimate for the rest of training, without the validations."""
        rate, step_rate = self._rate("batches"), self._rate("steps")
        if self.max_steps is not None and step_rate:
            return (self.max_steps - self.step) / step_rate
        if self.batches is None or not rate:
            return None
        return ((self.epochs - self.epoch + 1) * self.batches - self.batch) / rate

    @property
    def memory_bytes(self) -> int:
        """In use on the first device, or on a CPU by the process."""
        devices = self._mesh.own_devices
        stats = (devices[0].memory_stats() if devices else None) or {}
        return int(stats.get("bytes_in_use") or psutil.Process().memory_info().rss)

    def _rate(self, name: str) -> float | None:
        times = self._step_times.copy()  # The dashboard asks from another thread.
        if len(times) < 2 or (seconds := times[-1].end - times.popleft().end) <= 0:
            return None
        return sum(getattr(each, name) for each in times) / seconds or None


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
