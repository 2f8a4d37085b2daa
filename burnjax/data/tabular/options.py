"""The config keys of a table."""

from typing import Annotated, ClassVar, Final, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from burnjax._utils.encoding import Encoding
from burnjax.core.config import Config, FractionBelowOne

# Of the rules for reading and encoding. A stored encoder keeps its own: see `Encoder.version`.
VERSION: Final = 3
DEFAULT_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "\\N", "?")
MISSING_AMONG_WORDS = ("#N/A", "<NA>", "\\N")  # Only programs write these. NA may be a region.

Name = Annotated[str, Field(min_length=1)]


class FileOptions(Config):
    """How a file is read. What is not set is found from the file."""

    is_verbatim: ClassVar[bool] = False  # Whether the cells stay untrimmed, and in their own types.

    delimiter: str | None = Field(default=None, description="The character between two fields.")
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark.")
    dayfirst: bool | None = Field(
        default=None, description="Whether 01/02/2024 is in February, if no other date shows it."
    )
    two_digit_year_max: Annotated[int, Field(ge=1700, le=2299)] | None = Field(
        default=None,
        description="The latest year that two digits stand for. With 2030, 55 is 1955.",
    )
    timezone: str | None = Field(
        default=None,
        description="The zone of times that state none, such as `Europe/Rome` or `+01:00`. Other "
        "times are converted to it.",
    )
    encoding: Encoding | None = Field(
        default=None, description="The encoding of a file that is not Unicode, such as `cp1252`."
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
    sheet: str | None = Field(default=None, description="The sheet, if a workbook has several.")
    missing: tuple[str, ...] | None = Field(
        default=None,
        description="The cells that count as blank in every column, in any letter case. By "
        "default `NA`, `null` and the like are blank among numbers and dates, but not among words.",
    )

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter == "\\t" else delimiter  # As a shell or 'TOML' leaves it.
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f'got {delimiter!r}, but expected one character, such as ";".')
        return delimiter

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, zone: str | None) -> str | None:
        if zone is None:
            return None
        try:
            pc.local_timestamp(pa.scalar(0, pa.timestamp("s", zone)))
        except pa.ArrowInvalid:
            raise ValueError(
                f'got {zone!r}, but expected a time zone, such as "America/New_York" or "-05:00".'
            ) from None
        return zone


class TableOptions(FileOptions):
    """How a table is read, and what its columns are. What is not set is inferred."""

    target: Name | Annotated[tuple[Name, ...], Field(min_length=1)] = Field(
        kw_only=True, description="The column to predict, or several of numbers or of 0 and 1."
    )
    task: Literal["classification", "regression", "multilabel"] | None = Field(
        default=None, description="Whether the target is a class, a quantity or a set of labels."
    )
    label_separator: Name | None = Field(
        default=None, description="What stands between the labels of a multilabel target's cell."
    )
    numeric: tuple[str, ...] = Field(default=(), description="Columns to read as numbers.")
    categorical: tuple[str, ...] = Field(default=(), description="Columns to read as categories.")
    dates: tuple[str, ...] = Field(default=(), description="Columns to read as dates or times.")
    ignore: tuple[str, ...] = Field(default=(), description="Columns to leave out.")
    text: str | None = Field(default=None, description="The column that a text model reads.")
    bins: NonNegativeInt = Field(
        default=6, le=1000, description="Quantile bins for each number and date. 0 turns them off."
    )
    valid_fraction: FractionBelowOne = Field(
        default=0.1, description="The share held out for validation, without `valid_path`."
    )
    test_fraction: FractionBelowOne = Field(
        default=0.0, description="The share held out as a test set, without `test_path`."
    )
    split_by_time: str | Literal[False] | None = Field(
        default=None,
        description="A column of dates or numbers, whose latest rows are held out. By default, "
        "the one whose order the rows follow, if any. `false` splits at random.",
    )
    split_by_group: str | None = Field(
        default=None, description="A column whose rows of one value all stay in one split."
    )

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target
