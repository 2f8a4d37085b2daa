"""Dates and times as people write them, in seconds since 1970 on one clock."""

import contextlib
import datetime
import functools
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.tabular.numbers import is_placeholder
from burnjax.data.tabular.table import Column, Mask, Numbers

DAY = 86_400
YEAR = 365.2425 * DAY
POSIX_YEAR_MAX = 2068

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
    r" ?((?P<half>[ap])\.?m\.?)? ?(?P<zone>(z|utc|gmt)?([-+]\d\d:?(\d\d)?|(?<=[ct])[-+]\d)?))?"
)
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha)|timestamp|^(day|month|time)$|_at$)|Date")
_ISO_ZONE = r"(:\d\d(?:\.\d+)?)(?:Z|[-+]\d\d(?::?\d\d)?)$"
_NEAR_YEARS = 10  # A date so little ahead is not one of a century ago.


class _Written(NamedTuple):
    """A column's cells, before they are put on one clock and in one century."""

    seconds: Numbers  # On the cell's own clock. Two-digit years run to 2068.
    offsets: Numbers  # That clock's seconds east of UTC, or NaN if the cell states none.
    has_short_year: Mask


def holds_dates(column: Column) -> bool:
    """Numbers are dates only among other dates, or if their range and the name both say so."""
    if column.duration_format:
        return False
    serials = column.numbers[~np.isnan(column.numbers)]
    if (is_text := column.is_stray).any():
        cells = column.take(is_text).sample
        found = sum(any(_parse(cell, order)[0] > -np.inf for order in _SPELLINGS) for cell in cells)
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
            np.abs(_written(column, True).seconds - _written(column, False).seconds) > 0,
            "and no other row shows whether the day or the month comes first. Set data.dayfirst "
            "to true or false, or list the column in data.ignore.",
        )
    return default


def find_timezone(column: Column) -> str | None:
    """Return the zone whose clock the cycles follow, or None if no time states one."""
    offsets = _parsed(column).offsets
    if zone := column.options.timezone or column.timezone:
        return zone
    if np.isnan(offsets).all():
        return None
    values, counts = np.unique(offsets[~np.isnan(offsets)], return_counts=True)
    # Summer time, where there is any. On winter's clock, a summer's midnight is the day before.
    minutes = int(values[values <= values[counts.argmax()] + 3600].max() / 60)
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def find_year_max(seconds: Numbers) -> int | None:
    """Return the end of the century in which a later file's two-digit years lie nearest these."""
    if not len(years := _years(seconds[~np.isnan(seconds)])):
        return None
    first, last, today = int(years.min()), int(years.max()), datetime.date.today().year
    if first + 99 < last:  # No century holds them all.
        return min(max(last, today + 1), POSIX_YEAR_MAX)
    return min((first + last) // 2 + 50, max(last, today) + _NEAR_YEARS)


def parse_dates(column: Column, year_max: int | None = None) -> Numbers:
    """Return each row's seconds, or NaN for a blank, with all that the column itself shows.

    Without a `year_max`, today's date decides whether a two-digit year is refused.
    """
    return parse_like(column, None, find_timezone(column), year_max)


def parse_like(
    column: Column, dayfirst: bool | None, timezone: str | None, year_max: int | None
) -> Numbers:
    """Return the seconds on the clock of `timezone`. The arguments are a training file's."""
    written = _parsed(column, dayfirst)
    if column.version < 3:
        return written.seconds
    seconds = _in_century(column, written, column.options.two_digit_year_max or year_max)
    return _on_clock(column, seconds, written.offsets, timezone or column.options.timezone)


def _in_century(column: Column, written: _Written, year_max: int | None) -> Numbers:
    if not (is_short := written.has_short_year).any():
        return written.seconds
    years = _years(np.nan_to_num(written.seconds))
    if year_max is None:
        today = datetime.date.today().year
        reaches_back = (years < 2000).any()
        if (is_unclear := is_short & (years > today + (1 if reaches_back else _NEAR_YEARS))).any():
            year = years[is_unclear][0]
            column.refuse(
                is_unclear,
                f"which may be in {year - 100} or in {year}. Set data.two_digit_year_max to the "
                f"latest year that a date can have, such as {today}, or write the years in full.",
            )
        return written.seconds
    months = np.nan_to_num(written.seconds).astype("M8[s]").astype("M8[M]")
    moved = months + (1200 * ((year_max - years) // 100) * is_short).astype("m8[M]")
    shifts: Numbers = (moved.astype("M8[s]") - months.astype("M8[s]")).astype(np.float64)
    return written.seconds + shifts


def _years(seconds: Numbers) -> NDArray[np.int64]:
    return seconds.astype("M8[s]").astype("M8[Y]").astype(np.int64) + 1970


def _on_clock(column: Column, seconds: Numbers, offsets: Numbers, zone: str | None) -> Numbers:
    is_zoned = ~np.isnan(offsets)
    if not is_zoned.any() and column.options.timezone in (None, zone):
        return seconds
    if zone is None:
        # Exports write a plain date as a midnight in UTC, and a plain time as a Unix time.
        column.refuse(
            is_zoned & (seconds % DAY > 0) & np.isnan(column.numbers),
            "but the times that the model was trained on have no time zone. Set data.timezone to "
            "the zone that they were in, or write these on the same clock, without a zone.",
        )
        return seconds
    whole = np.nan_to_num(seconds).astype(np.int64)
    if (own := column.options.timezone) not in (None, zone):
        times = pa.array(whole, pa.timestamp("s"))
        instants = pc.assume_timezone(times, own, ambiguous="earliest", nonexistent="latest")
        offsets = np.where(is_zoned, offsets, whole - np.asarray(instants.cast(pa.int64())))
    utc = whole - np.nan_to_num(offsets).astype(np.int64)
    local = np.asarray(pc.local_timestamp(pa.array(utc, pa.timestamp("s", zone))).cast(pa.int64()))
    moved = np.where(np.isnan(offsets), seconds, seconds + (local - whole))
    has_no_date = ((whole >= 0) & (whole < DAY)).all()
    return moved % DAY if has_no_date else moved


def _parsed(column: Column, dayfirst: bool | None = None) -> _Written:
    known = column.parsed_dates
    order = None if None in known else dayfirst  # If it needed none, any gives the same.
    if order not in known:
        known[order] = _parse_column(column, order)
    written: _Written = known[order]
    return written


def _parse_column(column: Column, dayfirst: bool | None) -> _Written:
    no_offsets, never = np.full(len(column.lines), np.nan), np.zeros(len(column.lines), bool)
    if column.duration_format:  # Times of day, which this file writes as the time since midnight.
        written = _Written(column.numbers, no_offsets, never)
    elif column.is_text and (seconds := _from_iso(column.cells, None)) is not None:
        return _Written(seconds, no_offsets, never)
    elif column.is_text and column.version >= 3 and (zoned := _from_zoned_iso(column.cells)):
        return _Written(*zoned, never)
    else:
        written = _written(column, bool(find_dayfirst(column, dayfirst)))
    column.refuse(
        np.isnan(written.seconds) & ~np.asarray(is_placeholder(column.text)),
        "but expected a date, such as 2024-01-31. Correct it, or list it in data.missing if it "
        "means a blank. If these are no dates, list the column in data.categorical or data.ignore.",
    )
    return written


def _from_iso(cells: Any, zone: str | None) -> Numbers | None:
    """Arrow reads ISO 8601, as typed columns are spelled, far faster than the patterns here."""
    kind = pa.timestamp("us", zone)
    try:
        cells[:100].cast(kind)  # A cast that fails is slow, so the first rows try it.
        ticks: Numbers = np.asarray(cells.cast(kind).cast(pa.int64()))
    except pa.ArrowInvalid:
        return None
    return ticks / 1e6


def _from_zoned_iso(cells: Any) -> tuple[Numbers, Numbers] | None:
    if (utc := _from_iso(cells, "UTC")) is None:
        return None
    local = _from_iso(pc.replace_substring_regex(cells, _ISO_ZONE, r"\1"), None)
    return None if local is None else (local, np.round(local - utc))


def _written(column: Column, dayfirst: bool) -> _Written:
    parsed = column.map(lambda cell: _parse(cell, dayfirst), np.float64)
    x, is_text = column.numbers, np.isnan(column.numbers)
    return _Written(
        np.where(is_text, parsed[:, 0], _from_numbers(x, column.unix_epoch_serial)),
        np.where(is_text, parsed[:, 1], np.where(x > 1e8, 0, np.nan)),  # Unix time is UTC.
        is_text & (parsed[:, 2] > 0),
    )


def _from_numbers(x: Numbers, unix_epoch_serial: int = Column.unix_epoch_serial) -> Numbers:
    """Read Excel's serial numbers, digits such as 20240131, and Unix seconds or milliseconds."""
    is_digits = (x > 1.6e7) & (x < 2.3e7)
    digits = np.full(len(x), np.nan)
    digits[is_digits] = [
        _day(f"{n // 1e4:.0f}-{n // 100 % 100:.0f}-{n % 100:g}")[0] for n in x[is_digits]
    ]
    ranges = [(x > 3000) & (x < 80_000), (x > 1e8) & (x < 1e10), (x > 1e11) & (x < 1e13)]
    return np.select(ranges, [np.round((x - unix_epoch_serial) * DAY), x, x / 1000], digits)


def _parse(cell: str, dayfirst: bool) -> tuple[float, float, bool]:
    """Return a cell's part of `_Written`."""
    if not 0 < len(cell) < 64 or not (match := _CELL.fullmatch(" ".join(cell.lower().split()))):
        return np.nan, np.nan, False
    hour, minute, second = (float(match[name] or 0) for name in ("hour", "minute", "second"))
    hour = hour % 12 + 12 * (match["half"] == "p") if match["half"] else hour
    has_day = match["day"] or not match["hour"]
    day, has_short_year = _day(match["day"], dayfirst) if has_day else (0, False)
    offset = _offset(match["zone"]) if match["zone"] and day == day else np.nan
    return day + 3600 * hour + 60 * minute + second, offset, has_short_year


@functools.lru_cache(2**8)
def _offset(zone: str) -> float:
    if not (match := re.search(r"([-+])(\d\d?):?(\d\d)?$", zone)):
        return 0
    return (3600 * int(match[2]) + 60 * int(match[3] or 0)) * (-1 if match[1] == "-" else 1)


@functools.lru_cache(2**16)
def _day(text: str, dayfirst: bool = False) -> tuple[float, bool]:
    """Return the day's first second, and whether its year has two digits."""
    for match in filter(None, (each.fullmatch(text) for each in _SPELLINGS[dayfirst])):
        year, month = int(match["year"]), match["month"]
        if is_short := year < 100:
            year = POSIX_YEAR_MAX - (POSIX_YEAR_MAX - year) % 100
        with contextlib.suppress(ValueError):
            month = int(month) if month.isdigit() else _MONTHS.index(month) + 1
            day = datetime.date(year, month, int(match.groupdict().get("day") or 1))
            return (day - datetime.date(1970, 1, 1)).days * DAY, is_short
    return np.nan, False
