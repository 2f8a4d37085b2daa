"""The config keys of a table."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from burnjax.core import Config

DEFAULT_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "\\N", "?")


class FileOptions(Config):
    """How a file is read. What is not set is found from the file."""

    delimiter: str | None = Field(default=None, description="The character between two fields.")
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark.")
    encoding: str | None = Field(
        default=None,
        description="Of a file that is not UTF-8 and has no byte-order mark. By default, "
        "Windows-1252.",
    )
    quotes: bool = Field(
        default=True, description="Whether double quotes enclose fields. Many TSV files need false."
    )
    header_row: NonNegativeInt | None = Field(
        default=None,
        description="The line of the column names. With 0 there is none, and they are "
        "`column_1`, `column_2` and so on.",
    )
    last_row: PositiveInt | None = Field(
        default=None,
        description="The last line of data, to leave out notes below it. It also turns off "
        "the check for totals.",
    )
    table: str | None = Field(
        default=None, description="The table or view of a SQLite file, if it has several."
    )
    missing: tuple[str, ...] = Field(
        default=DEFAULT_MISSING, description="The cells that count as blank, in any letter case."
    )

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter == "\\t" else delimiter  # As a shell or 'TOML' leaves it.
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f'got {delimiter!r}, but expected one character, such as ";".')
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except (LookupError, ValueError):
            raise ValueError(
                f'got {encoding!r}, but expected an encoding, such as "cp1251" or "shift_jis".'
            ) from None
        return encoding


class TableOptions(FileOptions):
    """How a table is read, and what its columns are. What is not set is inferred."""

    target: str = Field(kw_only=True, min_length=1, description="The column to predict.")
    task: Literal["classification", "regression"] | None = Field(
        default=None, description="Whether the target is a class or a quantity."
    )
    numeric: tuple[str, ...] = Field(default=(), description="Columns to read as numbers.")
    categorical: tuple[str, ...] = Field(default=(), description="Columns to read as categories.")
    ignore: tuple[str, ...] = Field(default=(), description="Columns to leave out.")
    text: str | None = Field(default=None, description="The column that a text model reads.")
