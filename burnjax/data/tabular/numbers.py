"""Numbers as people write them."""

import collections
import contextlib
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from burnjax.data.tabular.options import DEFAULT_MISSING

MAX_MAGNITUDE = 1e100  # So that a variance cannot overflow.
# These may be real categories, so they are blanks only among numbers and dates.
PLACEHOLDERS = ["", "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"]
PLACEHOLDERS += [marker.lower() for marker in DEFAULT_MISSING]
# Spaces and full-width forms. NFKC of the whole cell would also make 102 of 10².
_WIDE = re.compile(r"[\s\uff01-\uff60\uffe0-\uffe6]")


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    lakhs = "| [0-9]{2}," if thousands == "," else ""
    return re.compile(
        rf"""(?P<bracket>\()? (?P<sign>[-+]?) (?:(?P<before>[$€£¥₹])\ ?(?P<late_sign>-?))?
        (?=[{decimal}]?[0-9])
        (?P<whole>[0-9]* | [1-9][0-9]{{0,2}} (?P<group>[{thousands}\ '])
            (?:[0-9]{{3}}(?P=group) {lakhs})* [0-9]{{3}})
        (?:[{decimal}](?P<fraction>[0-9]*))? (?P<exponent>[eE][-+]?[0-9]+)?
        (?:\ ?(?P<after>[$€£¥₹%]))? (?(bracket)\))""",
        re.VERBOSE,
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def marks_that_fit(cell: str) -> list[str]:
    """Return the decimal marks with which the cell is a number."""
    return [mark for mark in _GRAMMARS if parse(cell.strip(), mark)[1] is not None]


def is_number(cell: str) -> bool:
    return bool(marks_that_fit(cell))


def is_placeholder(text: Any) -> Any:
    return pc.is_in(pc.ascii_lower(text), pa.array(PLACEHOLDERS))


def cast(cells: Any, decimal: str) -> NDArray[np.float64] | None:
    """Convert a typed column, or one of plain numbers, which needs no grammar."""
    with contextlib.suppress(pa.ArrowInvalid):
        if cells.type in (pa.string(), pa.large_string()):
            cells = pc.if_else(is_placeholder(cells), None, cells)
            if decimal == ",":
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        return np.asarray(cells.cast(pa.float64(), safe=False))
    return None


def parse_all(cells: Any, decimal: str) -> NDArray[np.float64]:
    numbers = np.full(len(cells), np.nan)
    may_be = np.flatnonzero(pc.match_substring_regex(cells, r"^\PL*\pN"))
    parsed = [parse(cell, decimal) for cell in cells.take(may_be).to_pylist()]
    units = collections.Counter(unit for _, unit in parsed if unit is not None)
    main_unit = max(units, key=units.__getitem__, default="")
    # 5 among percentages, or €5 among dollars, is not comparable with the rest.
    numbers[may_be] = [x if unit == main_unit or x == 0 else np.nan for x, unit in parsed]
    return numbers


def parse(cell: str, decimal: str) -> tuple[float, str | None]:
    """Return the number and its unit, or NaN and None."""
    if not cell.isascii() and len(cell) < 64:
        cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        cell = _WIDE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), cell)
    if not (match := _GRAMMARS[decimal].fullmatch(cell)):
        return np.nan, None
    part = match.groupdict("")
    if len(signs := part["bracket"] + part["sign"] + part["late_sign"]) > 1:
        return np.nan, None
    sign, whole = "-" if signs in ("(", "-") else "", part["whole"].replace(part["group"], "")
    number = float(f"{sign}{whole}.{part['fraction']}{part['exponent']}")
    return number / 100 if part["after"] == "%" else number, part["before"] + part["after"]
