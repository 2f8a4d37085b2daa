"""Parquet files, through pyarrow."""

import contextlib
from pathlib import Path
from typing import Any

from burnjax.core import InputError
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.table import Table, rows_in_a_chunk
from burnjax.data.tabular.typed_columns import gather_typed


def read_parquet(path: Path, options: FileOptions) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{path} is a Parquet file, which needs pyarrow. Run: pip install 'burnjax[parquet]'"
        ) from None

    def cells(array: Any) -> list[Any]:
        if pyarrow.types.is_nested(array.type):
            return [b""] * len(array)
        with contextlib.suppress(pyarrow.ArrowException):  # Bytes that are not text stay bytes.
            # Arrow spells a float32 as it was typed, where Python would add digits.
            text = array.cast(pyarrow.large_string()).to_pylist()
            is_float = pyarrow.types.is_floating(array.type) or pyarrow.types.is_decimal(array.type)
            if is_float and options.decimal == ",":
                return [cell and cell.replace(".", ",") for cell in text]
            return list(text)
        return list(array.to_pylist())

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            batches = file.iter_batches(rows_in_a_chunk(len(names) or 1))
            return gather_typed(
                path, names, (list(map(cells, b.columns)) for b in batches), options
            )
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
