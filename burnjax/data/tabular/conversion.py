"""From a reader's Arrow arrays, of any type, to a table."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from burnjax.core import InputError
from burnjax.data.tabular import durations
from burnjax.data.tabular.options import VERSION, FileOptions
from burnjax.data.tabular.table import Column, Rows, Table, clean, show

MAX_COLUMNS = 50_000
_MAX_STRING_BYTES = 2**30  # Well within what the 32-bit offsets of Arrow's `string` reach.


def make_table(
    path: Path,
    names: Sequence[str],
    arrays: Sequence[Any],
    options: FileOptions,
    lines: Rows | None = None,
    version: int = VERSION,
) -> Table:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, but the limit is {MAX_COLUMNS:,}.")
    if not arrays or not len(arrays[0]):
        raise InputError(f"{path} has no rows of data.")
    lines = np.arange(1, len(arrays[0]) + 1) if lines is None else lines
    columns: dict[str, Column] = {}
    for index, (given, array) in enumerate(zip(names, arrays, strict=True), 1):
        if (name := clean(given) or f"unnamed_{index}") in columns:
            raise InputError(
                f"{path}: columns {list(columns).index(name) + 1} and {index} are both named "
                f"{show(name)}. Rename one, or set data.header_row if the names are in another row."
            )
        stored = Column(name, array, path, lines, options, version)
        columns[name] = stored if options.is_verbatim else _column(stored)
    return Table(path, columns, lines)


def _column(stored: Column) -> Column:
    """Turn an array of any type into one of numbers, lists or trimmed strings."""
    array, kind = stored.raw, stored.raw.type
    with_raw = partial(dataclasses.replace, stored)
    if pa.types.is_decimal(kind) or kind in (pa.float16(), pa.float32()):
        return with_raw(raw=array.cast(pa.string()).cast(pa.float64()))  # 0.1 stays 0.1, as in CSV.
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_nested(kind):
        return with_raw(is_opaque=pa.types.is_nested(kind))
    if stored.version < 3:
        array = pc.local_timestamp(array) if pa.types.is_timestamp(kind) else array
    elif pa.types.is_duration(kind):
        ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        per_second = 1e3 ** ["s", "ms", "us", "ns"].index(kind.unit)
        return with_raw(raw=pc.divide(ticks, per_second), duration_format="h:mm:ss")
    elif pa.types.is_timestamp(kind):
        array = array.cast(pa.timestamp("us", kind.tz), safe=False) if kind.unit == "ns" else array
        return with_raw(raw=array.cast(pa.string()), timezone=kind.tz)
    elif isinstance(kind, pa.UuidType):
        array = pa.array([x and str(x) for x in array.to_pylist()], pa.string())
    if (text := _as_text(array)) is None:
        return with_raw(raw=pa.nulls(len(array), pa.string()), is_opaque=True)
    text = _trimmed(text)
    format = durations.find_format(text) if stored.version >= 3 else None
    return with_raw(raw=text, duration_format=format)


def _as_text(array: Any) -> Any:
    """Return None for bytes that are not UTF-8, and for types that have no spelling."""
    if not pa.types.is_string(array.type):
        try:
            if pa.types.is_dictionary(array.type):  # Widened first, since its strings may repeat.
                array = array.cast(pa.dictionary(array.type.index_type, pa.large_string()))
            array = array.cast(pa.large_string())
        except pa.ArrowNotImplementedError:
            return None
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):
                raise
            return None
    return array.cast(pa.string() if array.nbytes <= _MAX_STRING_BYTES else pa.large_string())


def _trimmed(text: Any) -> Any:
    text = text if (trimmed := pc.utf8_trim_whitespace(text)).equals(text) else trimmed  # No copy.
    if pc.all(pc.string_is_ascii(text)).as_py() is not False:
        return text
    values = pc.unique(text).drop_null()  # Arrow's utf8_normalize does not compose letters.
    return pa.array(map(clean, values.to_pylist()), text.type).take(pc.index_in(text, values))
