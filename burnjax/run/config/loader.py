"""Reading a config file, and the `--set` overrides on top of it, into plain tables."""

import io
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from burnjax._utils.encoding import checked_encoding
from burnjax.core import InputError
from burnjax.run.config.schema import KINDS
from burnjax.run.config.types import IsPath, Toml

MAX_LEVELS = 32
_MAX_BYTES = 2**20
# Even if it is 2024.
_ALWAYS_TEXT = re.compile(r"data\.(\w*path|target|text|table|sheet|image\w*|split_by_\w+)")
_LONG_DOTTED_KEY = re.compile(r"(?:\.[^.=,\n]++){500}")  # tomllib would take quadratic time.


def read_tables(path: Path, overrides: Sequence[str] = ()) -> Toml:
    """A path in the file is relative to the file, and one in an override to the shell."""
    tables = _parse_file(path)
    anchor_paths(tables, path.parent)
    for override in overrides:
        _override(tables, override)
    anchor_paths(tables, Path.cwd())
    _check_depth(path, tables)
    return tables


def _parse_file(path: Path) -> Toml:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES:,} bytes, but expected a short TOML config.")
    text = content.decode(checked_encoding(io.BytesIO(content), path, None, "Save it as UTF-8."))
    if _LONG_DOTTED_KEY.search(text):
        raise _too_deep(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError:
        raise InputError(f"{path} holds too long a number.") from None


def _check_depth(path: Path, tables: Toml) -> None:
    level: list[Any] = [tables]
    for _ in range(MAX_LEVELS + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        level = [x for each in nests for x in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} nests too deeply. The limit is {MAX_LEVELS} levels.")


def anchor_paths(tables: Toml, base: Path) -> None:
    data, model, train = (
        x if isinstance(x := tables.get(name), dict) else {} for name in ("data", "model", "train")
    )
    for key, marker in _path_keys(data.get("kind")).items():
        if isinstance(data.get(key), str) and data[key] not in marker.names:
            data[key] = _anchored(f"data.{key}", data[key], base)
    if isinstance(folders := tables.get("python_path"), list):
        tables["python_path"] = [_anchored("python_path", str(each), base) for each in folders]
    # What is not a folder stays as it is, as the name of a model to download.
    for table, key in ((model, "pretrained"), (train, "teacher")):
        if isinstance(name := table.get(key), str) and name:
            folder = os.path.join(base, os.path.expanduser(name))  # noqa: PTH111, PTH118
            if os.path.isdir(folder):  # noqa: PTH112  # Unlike pathlib's, these never raise.
                table[key] = str(Path(folder).resolve())


def _path_keys(kind: Any) -> dict[str, IsPath]:
    """`path` is one for every kind, a user's function included."""
    section = KINDS["data"].get(str(kind))
    fields = section.model_fields.items() if section else ()
    marked = {key: x for key, field in fields for x in field.metadata if isinstance(x, IsPath)}
    return {"path": IsPath(), **marked}


def _anchored(key: str, path: str, base: Path) -> str:
    if not path or re.search(r"[\x00-\x1f]", path):
        raise InputError(
            f"{key} is {path!r}, but expected a path. In TOML, put a path with backslashes in "
            "'single quotes'."
        )
    try:
        return str((base / Path(path).expanduser()).resolve())
    except (RuntimeError, OSError) as error:
        raise InputError(f"{key} is {path!r}, which leads nowhere: {error}") from None


def _override(tables: Toml, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not all(key.split(".")):
        raise InputError(f"Got --set {override!r}, but expected KEY=VALUE, as in train.epochs=4.")
    value = _parse_value(text)
    if key.startswith("sweep.vary.") and not isinstance(value, list | dict):
        listed = _parse_value(f"[{text}]")
        value = listed if isinstance(listed, list) else [*map(_parse_value, text.split(","))]
    is_targets = key == "data.target" and isinstance(value, list)
    is_off = key == "data.split_by_time" and isinstance(value, bool)
    is_text = _ALWAYS_TEXT.fullmatch(key) and not (isinstance(value, str) or is_targets or is_off)
    set_key(tables, key, text if is_text else value)


def set_key(tables: Toml, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise InputError(f"Cannot set {key}, because {parent} is {tables!r} and not a table.")
    tables[name] = value


def flattened(tables: Toml, is_leaf: Callable[[Toml], bool] = lambda _: False) -> Toml:
    """Return each value under its dotted key."""
    flat: Toml = {}
    for key, value in tables.items():
        if isinstance(value, dict) and not is_leaf(value):
            flat |= {f"{key}.{rest}": each for rest, each in flattened(value, is_leaf).items()}
        else:
            flat[key] = value
    return flat


def _parse_value(text: str) -> Any:
    """Read a TOML value. Anything else is a string whose quotes the shell has taken."""
    try:
        return tomllib.loads(f"value = {text}")["value"] if "\n" not in text else text
    except (ValueError, RecursionError):
        return text
