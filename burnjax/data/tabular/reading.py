"""Reading a table from a file of any format, which its first bytes tell."""

import gzip
import zlib
from collections.abc import Collection
from os import PathLike
from pathlib import Path

from burnjax.core import InputError
from burnjax.data.tabular.delimited import read_delimited
from burnjax.data.tabular.options import FileOptions
from burnjax.data.tabular.parquet import read_parquet
from burnjax.data.tabular.sqlite import read_sqlite
from burnjax.data.tabular.table import Table

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(
    path: str | PathLike[str], options: FileOptions, known_names: Collection[str] = ()
) -> Table:
    """Read delimited text, gzipped or not, Parquet or SQLite.

    In text, the columns that are known to be there show the header and the delimiter.
    """
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a pipe, but expected the file of a table.")
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
            return read_parquet(path, options)
        if start == b"SQLite format 3\0":
            return read_sqlite(path, options)
        if start.startswith(_WORKBOOKS):
            raise InputError(f"{path} is a workbook or a zip file. Save its table as CSV.")
        return read_delimited(path, options, known_names)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path} is a truncated or damaged gzip ({error}). Copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
