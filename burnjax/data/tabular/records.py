"""Reading a table's rows as dicts, with their texts and nested values as they were written."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from burnjax.core import InputError
from burnjax.data.tabular.options import VERSION, FileOptions
from burnjax.data.tabular.reading import JsonText, read_file
from burnjax.data.tabular.table import fold
from burnjax.data.tabular.typed import json_lines

Record = dict[str, Any]

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class _Verbatim(FileOptions):
    is_verbatim: ClassVar[bool] = True


def read_records(
    path: Path, options: dict[str, Any], known_names: Collection[str]
) -> tuple[dict[int, Record], tuple[str, ...]]:
    """Return the rows by their lines, and notes. The known columns may have any letter case."""
    found = read_file(path, _Verbatim(**options), known_names, VERSION)
    if not isinstance(found, JsonText):
        columns = [column.raw.to_pylist() for column in found.columns.values()]
        cells = (dict(zip(found.columns, row, strict=True)) for row in zip(*columns, strict=True))
        rows = dict(zip(found.lines.tolist(), cells, strict=True))
        if path.suffix.lower() == ".parquet":
            rows = {line: _without_nulls(row) for line, row in rows.items()}
    elif found.content.lstrip().startswith(b"["):
        rows = _json_array(path, found.content.decode())
    else:
        rows = json_lines(path, found.content, VERSION)
    names = {x: fold(x) if fold(x) in known_names else x for row in rows.values() for x in row}
    return {at: {names[x]: y for x, y in row.items()} for at, row in rows.items()}, found.notes


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _json_array(path: Path, text: str) -> dict[int, Record]:
    """Alpaca's and ShareGPT's files are arrays. Rows that share a line are counted instead."""
    try:
        rows = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} starts as a JSON array, but is not one: {error}.") from None
    lines, line, at, decode = [], 1, text.index("[") + 1, json.JSONDecoder().raw_decode
    counted = 0
    for row in rows:
        start = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
        lines.append(line := line + text.count("\n", counted, start))
        if not isinstance(row, dict):
            raise InputError(f"{path}: row {line} is {row!r:.60}, but expected an object.")
        counted, at = start, decode(text, start)[1]
    by_line = dict(zip(lines, rows, strict=True))
    return by_line if len(by_line) == len(rows) else dict(enumerate(rows, 1))
