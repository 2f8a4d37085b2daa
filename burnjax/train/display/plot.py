"""Curves in a terminal, drawn with the eight dots of Braille characters."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from rich.text import Text

from burnjax.train.display.text import number

Points = Sequence[tuple[float, float]]

_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_BLANK_BRAILLE = 0x2800


def draw(curves: Mapping[str, Points], width: int, height: int, has_braille: bool = True) -> Text:
    """Draw each style's `(x, y)` points, later ones on top. A wide range gets a log scale."""
    xs, ys = np.array([point for points in curves.values() for point in points]).T
    scale = np.log if ys.min() > 0 and ys.max() > 10 * ys.min() else np.asarray
    labels = {0: number(ys.max()), height - 1: number(ys.min())}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 1, 1)
    dots, styles = np.zeros((height, columns), int), np.full((height, columns), "", object)
    for style, points in curves.items():
        x, y = np.array(points).T
        x = (x - xs.min()) / (np.ptp(xs) or 1) * (2 * columns - 1)
        y = (scale(ys.max()) - scale(y)) / (np.ptp(scale(ys)) or 1) * (4 * height - 1)
        along = np.linspace(0, len(x) - 1, max(8 * columns, len(x)))
        column, row = (np.interp(along, range(len(x)), v).round().astype(int) for v in (x, y))
        cells = row // 4, column // 2
        dots[cells] = 0
        np.bitwise_or.at(dots, cells, _DOT_BITS[row % 4, column % 2])
        styles[cells] = style

    def character(bits: int) -> str:
        return " " if not bits else chr(_BLANK_BRAILLE + bits) if has_braille else "*"

    lines = []
    for at in range(height):
        lines.append(line := Text.assemble((f"{labels.get(at, ''):>{margin}} ", "dim")))
        cells_by_style = itertools.groupby(zip(styles[at], dots[at], strict=True), lambda c: c[0])
        for style, run in cells_by_style:
            line.append("".join(character(bits) for _, bits in run), style)
    return Text("\n", no_wrap=True).join(lines)
