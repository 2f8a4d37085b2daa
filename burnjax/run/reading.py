"""Reading a config file, and the `--set` overrides on top of it, into plain tables."""

import codecs
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnjax.core import InputError

Table = dict[str, Any]

_MOST_BYTES = 2**20


def read_tables(path: Path, overrides: Sequence[str] = ()) -> Table:
    """A path in the file is relative to the file, and one in an override to the shell."""
    tables = _parse_file(path)
    _anchor_path(tables, path.parent)
    _anchor_pretrained(tables, path.parent)
    for override in overrides:
        _override(tables, override)
    _anchor_path(tables, Path.cwd())
    _anchor_pretrained(tables, Path.cwd())
    return tables


def _parse_file(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES:,} bytes, but expected a short TOML config.")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply, or holds too long a number.") from None


def _anchor_path(tables: Table, base: Path) -> None:
    data = tables.get("data")
    if not isinstance(data, dict) or not isinstance(data.get("path"), str):
        return
    if not data["path"] or not data["path"].isprintable():
        raise InputError(
            f"data.path is {data['path']!r}, but expected a path. In TOML, put a path with "
            "backslashes in 'single quotes'."
        )
    try:
        data["path"] = str((base / Path(data["path"]).expanduser()).resolve())
    except (RuntimeError, OSError) as error:
        raise InputError(f"data.path is {data['path']!r}, which leads nowhere: {error}") from None


def _anchor_pretrained(tables: Table, base: Path) -> None:
    """What is not a folder stays as it is, as the name of a model to download."""
    model = tables.get("model")
    if isinstance(model, dict) and isinstance(name := model.get("pretrained"), str) and name:
        folder = os.path.join(base, os.path.expanduser(name))  # noqa: PTH111, PTH118
        if os.path.isdir(folder):  # noqa: PTH112  # Unlike pathlib's, these never raise.
            model["pretrained"] = str(Path(folder).resolve())


def _override(tables: Table, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    *parents, name = key.split(".")
    if not equals or not name or not all(parents):
        raise InputError(f"Got --set {override!r}, but expected KEY=VALUE, as in train.epochs=4.")
    table = tables
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}, because {parent} is {table!r} and not a table.")
    value = _parse_value(text)
    table[name] = text if name == "path" and not isinstance(value, str) else value


def _parse_value(text: str) -> Any:
    """Read a TOML value. Anything else is a string whose quotes the shell has taken."""
    try:
        return tomllib.loads(f"value = {text}")["value"] if "\n" not in text else text
    except (ValueError, RecursionError):
        return text
