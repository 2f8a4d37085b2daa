"""The live view in a terminal. Every string goes in as `Text`, so none can act as markup."""

import math

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from burnjax.train.callbacks import Callback, Progress
from burnjax.train.display import plot
from burnjax.train.display.text import epoch_of, named, number, speed_and_memory, step_of, time_left
from burnjax.train.history import HistoryEntry, Monitor, scalar_metrics
from burnjax.train.output import RESERVED_NAMES

_STYLES = {"train": "cyan", "valid": "yellow", "best": "green"}
_EXTRA_STYLES = ("magenta", "blue", "red", "bright_green", "bright_white")
_MAX_POINTS = 256
_MIN_WIDTH_SIDE_BY_SIDE, _MAX_WIDTH, _PLOT_HEIGHT = 90, 140, 9


class Dashboard(Callback):
    def __init__(self, console: Console, monitor: Monitor) -> None:
        self._console, self._monitor = console, monitor
        self._curves = {"train": _Curve(), "valid": _Curve()}
        self._extras: dict[str, tuple[str, _Curve]] = {}  # With the style of each.
        self._latest: dict[str, HistoryEntry] = {}

    def on_start(self, progress: Progress) -> None:
        self._progress = progress
        for entry in progress.history:
            self._note(entry)
        self._curves["train"] = self._curve_so_far("loss")
        self._note_best()
        if progress.step:
            self._console.print(Text(f"Resuming after step {progress.step}."))
        # Standard output is for results, so it joins the view only if it shares the terminal.
        self._live = Live(
            console=self._console,
            get_renderable=self.render,
            refresh_per_second=2,
            redirect_stdout=Console().is_terminal,
        )
        self._live.start(refresh=True)

    def on_step(self, progress: Progress) -> None:
        if progress.recent:
            self._curves["train"].add(progress.step, progress.recent["loss"])
        for name, value in progress.recent.items():
            has_room = len(self._extras) < len(_EXTRA_STYLES)
            if name not in (*RESERVED_NAMES, *self._extras) and has_room:
                new = _EXTRA_STYLES[len(self._extras)], self._curve_so_far(name)
                self._extras = self._extras | {name: new}  # A new dict, since another thread draws.
            if name in self._extras:
                self._extras[name][1].add(progress.step, value)

    def _curve_so_far(self, name: str) -> "_Curve":
        curve = _Curve()
        for entry in self._progress.history:
            if entry["split"] == "train" and entry.get(name) is not None:
                curve.add(entry["step"], entry[name])
        return curve

    def on_entry(self, progress: Progress, entry: HistoryEntry) -> None:
        self._note(entry)
        if entry["split"] == self._monitor.split:
            self._note_best()

    def on_end(self, progress: Progress) -> None:
        self._live.stop()

    def _note(self, entry: HistoryEntry) -> None:
        self._latest[entry["split"]] = entry
        if entry["split"] == "valid":
            self._curves["valid"].add(entry["step"], entry["loss"])

    def _note_best(self) -> None:
        if best := self._monitor.best(self._progress.history):
            self._latest["best"] = best

    def render(self) -> RenderableType:
        width, metrics = min(self._console.width, _MAX_WIDTH), self._metrics()
        body: list[RenderableType] = [metrics]
        styled = (*self._extras.values(), *((_STYLES[x], c) for x, c in self._curves.items()))
        curves = {style: curve.points for style, curve in styled if curve.points}
        is_wide = width >= _MIN_WIDTH_SIDE_BY_SIDE
        height = min(_PLOT_HEIGHT, self._console.height - 8 - (0 if is_wide else metrics.row_count))
        if curves and height >= 3:
            room = width - (self._console.measure(metrics).maximum + 3 if is_wide else 0)
            body.append(plot.draw(curves, room, height, not self._console.options.ascii_only))
        if is_wide:
            beside = Table.grid(padding=(0, 3))
            beside.add_row(*body)
            body = [beside]
        return Group(self._heading(width), *body, self._footer())

    def _heading(self, width: int) -> RenderableType:
        progress, row = self._progress, Table.grid(padding=(0, 1))
        title = epoch_of(progress, progress.epoch)
        done = (progress.epoch - 1) * (progress.batches or 0) + progress.batch
        total = progress.batches and progress.epochs * progress.batches
        if progress.max_steps:
            done, total = progress.step, progress.max_steps
        after = "  ".join([step_of(progress, progress.step, ","), *time_left(progress)])
        bar = ProgressBar(total, done, width=max(width - len(title) - len(after) - 2, 1))
        row.add_row(Text(title, "bold", no_wrap=True), bar, Text(after, no_wrap=True))
        return row

    def _metrics(self) -> Table:
        latest = self._latest.copy()  # The training thread may add to it.
        columns = {split: scalar_metrics(latest[split]) for split in _STYLES if split in latest}
        table = Table("", box=None, pad_edge=False)
        for split in columns:
            table.add_column(Text(split, _STYLES[split]), justify="right", no_wrap=True)
        names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
        for name in [name for name in names if name not in ("gradient_norm", "learning_rate")]:
            cells = (number(each[name]) if name in each else "" for each in columns.values())
            table.add_row(*map(Text, (name, *cells)))
        return table

    def _footer(self) -> Text:
        """An extra has the colour of its curve."""
        recent, colours = self._progress.recent, {x: y[0] for x, y in self._extras.items()}
        parts = [
            Text(x, colours.get(name, "dim")) for name, x in zip(recent, named(recent), strict=True)
        ]
        lines: list[Text] = []
        for part in (*parts, *(Text(x, "dim") for x in speed_and_memory(self._progress))):
            if lines and len(lines[-1]) + 2 + len(part) <= self._console.width:
                lines[-1] = Text.assemble(lines[-1], "  ", part)
            else:  # Break between metrics, and never inside one.
                lines.append(part)
        return Text("\n").join(lines)


class _Curve:
    """Means over spans of values, which double in length so that the points stay few."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._span, self._count, self._total = 1, 0, 0.0

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        self._count, self._total = self._count + 1, self._total + value
        if self._count < self._span:
            return
        points = [*self.points, (step, self._total / self._count)]
        if len(points) == _MAX_POINTS:
            pairs = zip(points[::2], points[1::2], strict=True)
            points, self._span = [(b[0], (a[1] + b[1]) / 2) for a, b in pairs], 2 * self._span
        self.points, self._count, self._total = points, 0, 0.0
