"""Dates and times as people write them, in seconds since 1970 on the clock that was written."""

import contextlib
import datetime
import functools
import re

import numpy as np
import pyarrow as pa

from burnjax.core import InputError
from burnjax.data.tabular.numbers import is_placeholder
from burnjax.data.tabular.table import Column, Numbers

DAY = 86_400
YEAR = 365.2425 * DAY

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_PARTS = {
    "Y": r"(?P<year>(1[6-9]|2[0-2])\d\d)",
    "W": r"(?P<year>(1[6-9]|2[0-2])?\d\d)",
    "M": r"(?P<month>\d\d?)",
    "N": rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}",
    "D": r"(?P<day>\d\d?)(st|nd|rd|th|日)?",
    "/": r"(?:[-/.年月] ?)",
    " ": r"[-/., ]*",
}
_SPELLINGS = {
    dayfirst: [
        re.compile(each.translate(str.maketrans(_PARTS)))
        for each in ("Y/M(/D|月)?", "M/Y", numeric, "(D )?N Y", "D N W", r"N D\b W", "Y N( D)?")
    ]
    for dayfirst, numeric in ((True, "D/M/W"), (False, "M/D/W"))
}
_CELL = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+)?(?P<day>.*?)"
    r"(([t, ]+|^)(at )?(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(:(?P<second>\d\d(\.\d+)?))?"
    r" ?((?P<half>[ap])\.?m\.?)? ?(z|utc|gmt)?([-+]\d\d:?(\d\d)?)?)?"
)
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha)|timestamp|^(day|month|time)$|_at$)|Date")


def holds_dates(column: Column) -> bool:
    """Numbers are dates only among other dates, or if their range and the name both say so."""
    serials = column.numbers[~np.isnan(column.numbers)]
    if (is_text := column.is_stray).any():
        cells = column.take(is_text).sample
        found = sum(_parse(cell, True) > -np.inf or _parse(cell, False) > -np.inf for cell in cells)
        others = np.isnan(_from_numbers(serials)).sum()
        return bool(2 * found > len(cells) and others < is_text.sum())
    may_be = bool(_DATE_NAME.search(column.name)) and len(serials) > 0 and serials.min() > 20_000
    return bool(may_be and not np.isnan(_from_numbers(serials)).any())


def find_dayfirst(column: Column, default: bool | None = None) -> bool | None:
    """Return the order that the column shows, or else the key's or `default`, if one is needed."""
    small, large, mark = r"(0?\d|1[0-2])", r"(1[3-9]|[23]\d)", r"[-/.] ?"
    pairs = (large, small), (small, large), (small, small)
    day, month, either = (column.matches(rf"^\D*{a}{mark}{b}{mark}\d\d") for a, b in pairs)
    if day.any() and month.any():
        raise InputError(
            f"{column.path}: {column.first(day)}, with the day first, but {column.first(month)}, "
            "with the month first. Write them alike, or list the column in data.ignore."
        )
    if day.any() or month.any():
        return bool(day.any())
    default = default if column.options.dayfirst is None else column.options.dayfirst
    if default is None and either.any():
        column.refuse(
            np.abs(_seconds(column, True) - _seconds(column, False)) > 0,
            "and no other row shows whether the day or the month comes first. Set data.dayfirst "
            "to true or false, or list the column in data.ignore.",
        )
    return default


def parse_dates(column: Column, dayfirst: bool | None = None) -> Numbers:
    """Return each row's seconds, or NaN for a blank. `dayfirst` is for a column that shows none."""
    order = None if None in column.seconds else dayfirst  # If it needed none, any gives the same.
    if order not in column.seconds:
        column.seconds[order] = _parse_column(column, order)
    return column.seconds[order]


def _parse_column(column: Column, dayfirst: bool | None) -> Numbers:
    with contextlib.suppress(pa.ArrowException):  # ISO 8601, and typed columns.
        if pa.types.is_string(column.cells.type):
            ticks: Numbers = np.asarray(column.cells.cast(pa.timestamp("us")).cast(pa.int64()))
            return ticks / 1e6
    seconds = _seconds(column, bool(find_dayfirst(column, dayfirst)))
    column.refuse(
        np.isnan(seconds) & ~np.asarray(is_placeholder(column.text)),
        "but expected a date, such as 2024-01-31. Correct it, or list it in data.missing if it "
        "means a blank. If these are no dates, list the column in data.categorical or data.ignore.",
    )
    return seconds


def _seconds(column: Column, dayfirst: bool) -> Numbers:
    written = column.map(lambda cell: _parse(cell, dayfirst), np.float64)
    return np.where(np.isnan(column.numbers), written, _from_numbers(column.numbers))


def _from_numbers(x: Numbers) -> Numbers:
    """Read Excel's serial numbers, digits such as 20240131, and Unix seconds or milliseconds."""
    is_digits = (x > 1.6e7) & (x < 2.3e7)
    digits = np.full(len(x), np.nan)
    digits[is_digits] = [
        _day(f"{n // 1e4:.0f}-{n // 100 % 100:.0f}-{n % 100:g}") for n in x[is_digits]
    ]
    ranges = [(x > 3000) & (x < 80_000), (x > 1e8) & (x < 1e10), (x > 1e11) & (x < 1e13)]
    return np.select(ranges, [np.round((x - 25_569) * DAY), x, x / 1000], digits)


def _parse(cell: str, dayfirst: bool) -> float:
    if not 0 < len(cell) < 64 or not (match := _CELL.fullmatch(" ".join(cell.lower().split()))):
        return np.nan
    hour, minute, second = (float(match[name] or 0) for name in ("hour", "minute", "second"))
    hour = hour % 12 + 12 * (match["half"] == "p") if match["half"] else hour
    day = _day(match["day"], dayfirst) if match["day"] or not match["hour"] else 0
    return day + 3600 * hour + 60 * minute + second


@functools.lru_cache(2**16)
def _day(text: str, dayfirst: bool = False) -> float:
    for match in filter(None, (each.fullmatch(text) for each in _SPELLINGS[dayfirst])):
        year, month = int(match["year"]), match["month"]
        year += 0 if year > 99 else 1900 if year > 68 else 2000  # As POSIX has it.
        with contextlib.suppress(ValueError):
            month = int(month) if month.isdigit() else _MONTHS.index(month) + 1
            day = datetime.date(year, month, int(match.groupdict().get("day") or 1))
            return (day - datetime.date(1970, 1, 1)).days * DAY
    return np.nan
