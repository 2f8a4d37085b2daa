"""The checks that readers share, so that a file costs time and memory in proportion to its size."""

import io
import math
import reprlib
from pathlib import Path
from typing import Any, BinaryIO

import msgpack

from burnjax._utils.files import UnsupportedError
from burnjax.core import InputError

MAX_DEPTH = 100
_MAX_RANK = 64  # NumPy's.
_MAX_SIZE = 2**58  # Values of 16 bytes can still be addressed.
_MAX_CONTAINERS = 10**6  # A tensor takes about four.
_MSGPACK_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_MSGPACK_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])

_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxstring, _REPR.maxother = 2, 100, 100


def brief(value: Any) -> str:
    """Like `repr`, which can take exponential time on lists that a pickle shares."""
    return _REPR.repr(value)[:100]


def unknown_dtype(owner: str, dtype: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{owner} has the dtype {brief(dtype)}, which is quantized or unknown. Save it as floats."
    )


def checked_sizes(owner: str, sizes: Any, count: int | None = None) -> tuple[int, ...]:
    if not (
        isinstance(sizes, list | tuple)
        and (len(sizes) <= _MAX_RANK if count is None else len(sizes) == count)
        and all(type(size) is int and 0 <= size < 2**64 for size in sizes)
    ):
        wanted = f"at most {_MAX_RANK}" if count is None else count
        raise ValueError(f"{owner} has {brief(sizes)} in place of {wanted} sizes")
    return tuple(sizes)


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    sizes = checked_sizes(repr(name), shape)
    if math.prod(filter(None, sizes)) > _MAX_SIZE:
        raise ValueError(f"{name!r} has the shape {brief(sizes)}, which no array can have")
    return sizes


def checked_dict(owner: str, value: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{owner} is {brief(value)}, but should be a map")
    for key in keys:
        if key not in value:
            raise ValueError(f"{owner} lacks {key!r}")
    return value


def read_exactly(file: BinaryIO, size: int) -> bytes:
    """Unlike `read`, allocate nothing for a size that the file does not have."""
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    if size > end - start:
        raise ValueError(f"it ends at byte {end:,}, but needs {start + size:,}")
    file.seek(start)
    return file.read(size)


def check_json(path: Path, content: bytes) -> None:
    """Refuse a tree that is too large before parsing it, which takes about 70 bytes a value."""
    containers = content.count(b"{") + content.count(b"[")
    _check_counts(path, content.count(b",") + content.count(b":"), containers, _max_values(path))


def check_msgpack(path: Path, content: bytes) -> None:
    """Like `check_json`."""
    unpacker = msgpack.Unpacker(
        io.BytesIO(content), read_size=min(len(content), 2**20), max_buffer_size=len(content) or 1
    )
    seen, claimed, containers, limit = 0, 1, 0, _max_values(path)
    try:
        while seen < claimed:
            seen, code = seen + 1, content[unpacker.tell()]
            if code in _MSGPACK_MAPS:
                claimed += 2 * unpacker.read_map_header()
            elif code in _MSGPACK_ARRAYS:
                claimed += unpacker.read_array_header()
            else:
                unpacker.skip()
                continue
            if claimed > len(content):
                raise ValueError(f"it claims {claimed:,} values, in {len(content):,} bytes")
            _check_counts(path, claimed, containers := containers + 1, limit)
    except (IndexError, msgpack.OutOfData, msgpack.BufferFull):
        raise ValueError("it ends in the middle of a value") from None
    except msgpack.FormatError:
        raise ValueError(f"its byte {unpacker.tell():,} is not MessagePack") from None


def _max_values(path: Path) -> int:
    """Only a compressed file can exceed this, and weights take over a byte each even there."""
    return 2**21 + 4 * path.stat().st_size


def _check_counts(path: Path, values: int, containers: int, max_values: int) -> None:
    if values > max_values:
        raise InputError(
            f"{path} expands to more than {max_values:,} values, which is the limit for its size. "
            "If you trust it, store it without compression."
        )
    if containers > _MAX_CONTAINERS:
        raise ValueError(f"it holds over {_MAX_CONTAINERS:,} maps and lists")
