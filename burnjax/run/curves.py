"""The picture of a run's history."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from burnjax.train.history import Entry, figures_of


def draw_curves(history: Sequence[Entry]) -> bytes:
    """Return a PNG with a panel for each figure, and in it a line for each split."""
    names = list(figures_of(history[0]))
    figure = Figure(figsize=(4.5 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for split in dict.fromkeys(entry["split"] for entry in history):
            points = [(entry["epoch"], entry[name]) for entry in history if entry["split"] == split]
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=split)
        axes.set(xlabel="epoch", title=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()
