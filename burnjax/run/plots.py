"""The pictures of a run, and of several, as PNG."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from burnjax.train._internal import HistoryEntry, scalar_metrics

_PANELS_A_ROW, _MAX_MARKERS = 3, 40
_MAX_CLASSES_NAMED, _MAX_CLASSES_COUNTED, _MAX_NAME_LENGTH = 60, 25, 40


@contextlib.contextmanager
def _drawing(png: io.BytesIO, width: float, height: float) -> Iterator[Figure]:
    """Text shows as typed: neither dollar signs nor the user's settings make it mathematics."""
    literal: Any = {"text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(literal), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        figure.savefig(png, format="png", dpi=120)


def draw_curves(
    lines: Mapping[str, Sequence[Sequence[HistoryEntry]]], names: Sequence[str]
) -> bytes:
    """Draw a panel for each metric. Each label has a colour, and one curve for each history."""
    rows, columns = -(-len(names) // _PANELS_A_ROW), min(len(names), _PANELS_A_ROW)
    looks: dict[str, Any] = {
        label: {"color": f"C{at}", "linestyle": ("-", "--", ":", "-.")[at // 10 % 4]}
        for at, label in enumerate(lines)
    }
    png = io.BytesIO()
    with _drawing(png, max(4.5 * columns, 7), 3.2 * rows + 0.25 * len(lines)) as figure:
        for place, name in enumerate(names, start=1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step", title=name)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            for label, histories in lines.items():
                for history in histories:
                    points = [(e["step"], e[name]) for e in history if name in scalar_metrics(e)]
                    marker = "o" if len(points) <= _MAX_MARKERS else ""
                    axes.plot(*zip(*points, strict=True), marker=marker, ms=4, **looks[label])
        handles = [Line2D([], [], **look) for look in looks.values()]
        labels = [textwrap.shorten(label, 120) for label in lines]
        figure.legend(handles, labels, loc="outside lower left", frameon=False)
    return png.getvalue()


def draw_history(history: Sequence[HistoryEntry]) -> bytes:
    splits = dict.fromkeys(entry["split"] for entry in history)
    lines = {split: [[entry for entry in history if entry["split"] == split]] for split in splits}
    return draw_curves(lines, [*dict.fromkeys(name for e in history for name in scalar_metrics(e))])


def draw_confusion(counts: Sequence[Sequence[int]], classes: Sequence[str], split: str) -> bytes:
    """Each row is shaded by its shares, so that a rare class shows as well as a common one."""
    matrix, png = np.array(counts), io.BytesIO()
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    names = [
        name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
        for name in classes
    ]
    side = min(3 + 0.4 * len(classes), 13) + 0.08 * max(map(len, names))
    with _drawing(png, side, side) as figure:
        axes = figure.add_subplot(xlabel="predicted", ylabel="true", title=f"{split} rows")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= _MAX_CLASSES_NAMED:
            axes.set_xticks(
                range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor"
            )
            axes.set_yticks(range(len(names)), names)
        if len(classes) <= _MAX_CLASSES_COUNTED:
            for row, column in np.argwhere(matrix).tolist():
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(
                    column, row, matrix[row, column], ha="center", va="center", color=colour, size=8
                )
    return png.getvalue()
