"""Durations as spreadsheets, Python, pandas and ISO 8601 write them, in seconds."""

import re
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from burnjax.data.tabular.numbers import is_placeholder

# What a column's cells of two fields, such as 45:30, mean. With "h:mm:ss" it has none.
Format = Literal["h:mm:ss", "h:mm", "m:ss"]

_N = r"\d{1,12}(?:\.\d+)?"
_CLOCK = re.compile(
    r"(?:(-?\d{1,12}) days?,? \+?|(-?))(\d{1,12}):([0-5]\d)(?::([0-5]\d))?(\.\d+)?"
    r"|(-?\d{1,12}) days?",
    re.ASCII,
)
_ISO = re.compile(rf"(-?)P(?:(-?{_N})D)?(?:T(?:({_N})H)?(?:({_N})M)?(?:({_N})S)?)?", re.ASCII)
_START = re.compile(r"-?(\d+(:| day)|PT?-?\d)")
_TIME_OF_DAY = r"^(([01]?\d|2[0-3]):[0-5]\d|24:00)(:[0-5]\d)?(\.\d+)?$"
_TWO_FIELDS = r"^-?\d+:[0-5]\d(\.\d+)?$"
_WITH_A_UNIT = r"^-?(P.*\d[DHMS]|\d+ days?,? \+?\d+:\d\d:\d\d(\.\d+)?|\d+:\d\d:\d\d(\.\d+)?)$"
_MAX_RATIOS = 20  # So few values such as 60:40 are categories.
_CELLS_TRIED, _CELLS_SAMPLED = 20, 1000


def find_format(text: Any) -> Format | None:
    """Return None unless most of the strings are durations, and some are no time of day."""
    first = (text.drop_null() if text.null_count else text)[:_CELLS_TRIED]
    if not any(map(_START.match, first.to_pylist())):
        return None
    cells = pc.unique(text).drop_null()
    cells = cells.filter(pc.invert(is_placeholder(cells)))
    sample = cells[:: len(cells) // _CELLS_SAMPLED + 1].to_pylist()
    if 2 * sum(not np.isnan(parse(cell, "m:ss")) for cell in sample) <= len(sample):
        return None
    is_time, is_short, has_unit = (
        np.asarray(pc.match_substring_regex(cells, pattern))
        for pattern in (_TIME_OF_DAY, _TWO_FIELDS, _WITH_A_UNIT)
    )
    # A single 41:30 among times of day is a typo.
    is_long = (is_short & ~is_time).sum() > 1 and (len(cells) > _MAX_RATIOS or has_unit.any())
    if not (is_long or (has_unit & ~is_time).any()):
        return None
    if not is_short.any():
        return "h:mm:ss"
    has_fractions = pc.any(pc.match_substring(cells, ".")).as_py()
    return "m:ss" if has_unit.any() or has_fractions else "h:mm"


def parse(cell: str, format: Format) -> float:
    """Return NaN for what is no duration."""
    if match := _CLOCK.fullmatch(cell):
        days, sign, first, second, third, fraction, whole_days = match.groups("")
        if whole_days:
            return 86_400.0 * int(whole_days)
        if not third and format != "m:ss" and (format != "h:mm" or fraction):
            return np.nan
        fields = (0, first, second) if not third and format == "m:ss" else (first, second, third)
        parts = days, *fields[:2], f"{fields[2]}{fraction}"
    elif (match := _ISO.fullmatch(cell)) and any(match.groups()[1:]):
        sign, parts = match[1], match.groups("")[1:]
    else:
        return np.nan
    seconds = sum(
        float(x or 0) * unit for x, unit in zip(parts, (86_400, 3600, 60, 1), strict=True)
    )
    return -seconds if sign else seconds
