"""Numbers as people write them, and which mark is the decimal one."""

import collections
import contextlib
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.data.tabular.options import DEFAULT_MISSING
from burnjax.data.tabular.table import Column, Mask, Table

MAX_MAGNITUDE = 1e100  # So that a variance cannot overflow.

# These may be real categories, so they are blanks only among numbers.
_PLACEHOLDERS = {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
_PLACEHOLDERS |= {marker.casefold() for marker in DEFAULT_MISSING}
_ONLY_PLAIN = re.compile(r"[-+0-9.eE]*")
_VALUES_SAMPLED = 100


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


def is_number(cell: str) -> bool:
    return any(_match(cell, decimal) for decimal in _GRAMMARS)


def parse_numbers(column: Column, decimal: str) -> NDArray[np.float64]:
    """Return each of the column's values as a number, or NaN where it is blank or not one."""
    cells = column.values[1:].tolist()
    numbers = np.concatenate(
        [[np.nan], _parse_plain(cells, decimal) or _parse_each(cells, decimal)]
    )
    return np.where(np.abs(numbers) <= MAX_MAGNITUDE, numbers, np.nan)


def neither_numbers_nor_placeholders(column: Column, numbers: NDArray[np.float64]) -> Mask:
    """Mark the values that are neither numbers, nor blank, nor a stand-in such as a dash."""
    odd = not_numbers(numbers)
    odd[odd] = [cell.casefold() not in _PLACEHOLDERS for cell in column.values[odd].tolist()]
    return odd


def not_numbers(numbers: NDArray[np.float64]) -> Mask:
    odd = np.isnan(numbers)
    odd[0] = False
    return odd


def not_a_number(table: Table, column: Column, odd: Mask, otherwise: str = "") -> InputError:
    return InputError(
        f"{table.path}: {table.first_cell(column, odd)}, but expected a finite number, written "
        f"like the rest of the column. Correct it, or list it in data.missing if it means a blank."
        f" {otherwise}".strip()
    )


def find_decimal(table: Table, columns: Iterable[Column], default: str | None = None) -> str | None:
    """Return the decimal mark that these columns show, or None if none is needed.

    `1,234` shows nothing. `default` settles that, and otherwise it is an error.
    """
    shown: dict[str, str] = {}
    unclear = None
    for column in filter(_is_mostly_numbers, columns):
        for code, cell, marks in _cells_with_marks(column):
            if len(marks) == 1:
                shown.setdefault(marks[0], table.first_cell(column, code))
                break
            # Only where semicolons suggest decimal commas is there any doubt about 1.234.
            if not unclear and ("," in cell or table.delimiter == ";" or default == ","):
                unclear = table.first_cell(column, code)
    if len(shown) == 2:
        raise InputError(
            f"{table.path}: {shown['.']}, as with a decimal point, but {shown[',']}, as with a "
            "decimal comma. Correct one, or list its column in data.categorical or data.ignore."
        )
    if unclear and not shown and not default:
        raise InputError(
            f"{table.path}: {unclear}, whose mark may be a decimal one or separate thousands. "
            'Set data.decimal = "." or ",".'
        )
    return next(iter(shown), default if unclear else None)


def _is_mostly_numbers(column: Column) -> bool:
    cells = column.values[1 : _VALUES_SAMPLED + 1].tolist()
    cells = [cell for cell in cells if cell.casefold() not in _PLACEHOLDERS]
    return 2 * sum(map(is_number, cells)) >= len(cells)


def _cells_with_marks(column: Column) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each number that has a point or a comma, with the decimal marks that it allows."""
    for code, cell in enumerate(column.values.tolist()):
        if ("," in cell or "." in cell) and (marks := [m for m in _GRAMMARS if _match(cell, m)]):
            yield code, cell, marks


def _match(cell: str, decimal: str) -> re.Match[str] | None:
    if not cell.isascii():
        cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        cell = "".join(map(_narrow, cell)) if len(cell) < 64 else cell
    return _GRAMMARS[decimal].fullmatch(cell)


def _narrow(character: str) -> str:
    """Undo full-width forms and no-break spaces. All of NFKC would also make 102 of 10²."""
    form = unicodedata.decomposition(character)
    is_plain = form.startswith(("<wide>", "<noBreak>")) or character.isspace()
    return unicodedata.normalize("NFKC", character) if is_plain else character


def _parse_plain(cells: list[str], decimal: str) -> list[float] | None:
    """The usual column needs no grammar, and is several times faster without it."""
    if decimal == ",":
        swap = str.maketrans(",.", ".,")
        cells = [cell.translate(swap) for cell in cells]
    if _ONLY_PLAIN.fullmatch("".join(cells)):
        with contextlib.suppress(ValueError):
            return list(map(float, cells))
    return None


def _parse_each(cells: list[str], decimal: str) -> list[float]:
    parsed = [_parse(cell, decimal) for cell in cells]
    units = collections.Counter(unit for _, unit in parsed if unit is not None)
    main_unit = max(units, key=units.__getitem__, default="")
    # 5 among percentages, or €5 among dollars, is not comparable with the rest.
    return [number if unit == main_unit or number == 0 else np.nan for number, unit in parsed]


def _parse(cell: str, decimal: str) -> tuple[float, str | None]:
    if not (match := _match(cell, decimal)):
        return np.nan, None
    part = match.groupdict("")
    signs = part["bracket"] + part["sign"] + part["late_sign"]
    if len(signs) > 1:
        return np.nan, None
    whole = part["whole"].replace(part["group"], "")
    number = float(
        f"{'-' if signs in ('(', '-') else ''}{whole}.{part['fraction']}{part['exponent']}"
    )
    return number / 100 if part["after"] == "%" else number, part["before"] + part["after"]
