"""Progress on standard error: a bar in a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import rich.console
import rich.progress

Report = Callable[[int, float | None], None]  # Takes the batches done, and a recent mean loss.

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, epochs: int, batches: int | None, enabled: bool) -> None:
        self._epochs, self._batches, self._enabled = epochs, batches, enabled
        self._started = time.monotonic()

    @contextlib.contextmanager
    def epoch(self, number: int) -> Iterator[Report]:
        self._started = time.monotonic()
        console = rich.console.Console(stderr=True)
        if not (self._enabled and console.is_interactive):
            yield self._plain_report(number)
            return
        columns = (
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[loss]}"),
            rich.progress.TimeRemainingColumn(),
        )
        # Standard output is for results, so it must not be drawn into the bar's stream.
        with rich.progress.Progress(
            *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
        ) as bar:
            task = bar.add_task(self._title(number), total=self._batches, loss="")
            yield lambda done, loss: bar.update(task, completed=done, loss=_show_loss(loss))

    def _plain_report(self, number: int) -> Report:
        last_line = time.monotonic()

        def report(done: int, loss: float | None) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                count = f"{done}/{self._batches or '?'}"
                self.say(f"{self._title(number)}  batch {count}  {_show_loss(loss)}")

        return report

    def finish_epoch(self, number: int, splits: Mapping[str, Mapping[str, float]]) -> None:
        parts = [
            " ".join([split, *(f"{name} {value:.4f}" for name, value in figures.items())])
            for split, figures in splits.items()
        ]
        seconds = time.monotonic() - self._started
        self.say("  ".join([self._title(number), *parts, f"{seconds:.1f} s"]))

    def say(self, line: str) -> None:
        if self._enabled:
            print(line, file=sys.stderr, flush=True)

    def _title(self, number: int) -> str:
        return f"epoch {number}/{self._epochs}"


def _show_loss(loss: float | None) -> str:
    return "" if loss is None else f"loss {loss:.4f}"
