"""Burnpack (`.bpk`): a 10-byte header, a CBOR table, and tensors aligned to 256 bytes."""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cbor2
import numpy as np

from burnjax._utils.files import parse_errors, write_atomically
from burnjax.core.records import Record
from burnjax.store.formats import burn_dtypes
from burnjax.store.formats.contents import Contents, check_marks, checked_sizes, marked

_HEADER = struct.Struct("<4sHI")
_MAGIC, _VERSION, _ALIGNMENT = b"NRUB", 1, 256
_MAX_TABLE_BYTES = 100 * 2**20  # Burn's own limit.


class Burnpack(NamedTuple):
    tensors: Record  # In the order of their data.
    param_ids: dict[str, int]
    metadata: dict[str, str]


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def encode(pack: Burnpack) -> bytes:
    pieces: list[bytes | memoryview] = []
    entries, end = {}, 0
    for name, array in pack.tensors.items():
        start = _aligned(end)
        pieces += [bytes(start - end), np.ravel(array).view(np.uint8).data]
        end = start + array.nbytes
        entries[name] = {
            "dtype": burn_dtypes.name_of(array.dtype),
            "shape": list(array.shape),
            "data_offsets": [start, end],
            **({"param_id": pack.param_ids[name]} if name in pack.param_ids else {}),
        }
    metadata = {"metadata": dict(sorted(pack.metadata.items()))} if pack.metadata else {}
    table = cbor2.dumps({"tensors": dict(sorted(entries.items())), **metadata})
    head = _HEADER.pack(_MAGIC, _VERSION, len(table)) + table
    return b"".join([head.ljust(_aligned(len(head)), b"\0"), *pieces])


def decode(file: BinaryIO) -> Burnpack:
    size, _ = file.seek(0, os.SEEK_END), file.seek(0)
    magic, version, length = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version > _VERSION:
        raise ValueError(f"it starts with {magic!r} and version {version}, not {_MAGIC!r} and 1")
    if length > min(size - _HEADER.size, _MAX_TABLE_BYTES):
        raise ValueError(f"its header claims a table of {length:,} bytes, in a file of {size:,}")
    table, base = cbor2.loads(file.read(length)), _aligned(_HEADER.size + length)

    entries, tensors, reached = table["tensors"], {}, 0
    spans = {name: checked_sizes(name, entry["data_offsets"]) for name, entry in entries.items()}
    for name in sorted(spans, key=spans.__getitem__):
        start, end = spans[name]
        if not (isinstance(name, str) and reached <= start <= end <= size - base):
            raise ValueError(
                f"it puts {name!r} at bytes {base + start:,} to {base + end:,} of {size:,}, which "
                "are past the end or already taken"
            )
        file.seek(base + start)
        data, entry, reached = bytearray(end - start), entries[name], end
        file.readinto(data)  # type: ignore[attr-defined]
        tensors[name] = burn_dtypes.decode(name, data, entry["shape"], entry["dtype"])
    ids = {name: entry["param_id"] for name, entry in entries.items() if "param_id" in entry}
    return Burnpack(tensors, ids, table.get("metadata", {}))


def write(path: Path, contents: Contents) -> None:
    marks = {"format": "burnpack", "layout": contents.layout or "unknown"}
    write_atomically(path, encode(Burnpack(contents.tensors, {}, marked(contents.tensors, marks))))


def read(path: Path) -> Contents:
    with parse_errors(path, "a Burnpack file"), path.open("rb") as file:
        tensors, _, metadata = decode(file)
        check_marks(path, tensors, metadata)
        layout = metadata.get("layout", "burn") if metadata.get("producer") == "burnjax" else "burn"
        return Contents(tensors, None if layout == "unknown" else layout)
