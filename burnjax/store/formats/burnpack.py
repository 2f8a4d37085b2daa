"""Burnpack (`.bpk`): a 10-byte header, a CBOR table, and tensors aligned to 256 bytes.

Burn 0.19 aligned nothing, under the same version number.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from burnjax._utils.files import Piece, parse_errors, write_atomically
from burnjax.core.constants import Constants
from burnjax.core.records import Record
from burnjax.store.formats import burn_dtypes, cbor
from burnjax.store.formats.constants import packed, unpacked
from burnjax.store.formats.contents import Contents
from burnjax.store.formats.guards import checked_dict, checked_sizes
from burnjax.store.formats.marks import check_marks, marked
from burnjax.store.formats.streaming import Tensors, pieces

_HEADER = struct.Struct("<4sHI")
_MAGIC, _VERSION, _ALIGNMENT = b"NRUB", 1, 256
_MAX_TABLE_BYTES = 100 * 2**20  # Burn's own limit.


class Burnpack(NamedTuple):
    tensors: Record  # In the order of their data.
    param_ids: dict[str, int]
    metadata: dict[str, str]


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def encode(
    tensors: Tensors, param_ids: Mapping[str, int], metadata: Mapping[str, str]
) -> Iterator[Piece]:
    entries, gaps, end = {}, [], 0
    for name, tensor in tensors.items():
        start = _aligned(end)
        gaps.append(start - end)
        end = start + tensor.nbytes
        entries[name] = {
            "dtype": burn_dtypes.name_of(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
            **({"param_id": param_ids[name]} if name in param_ids else {}),
        }
    extra = {"metadata": metadata} if metadata else {}
    table = cbor.dumps({"tensors": dict(sorted(entries.items())), **extra})
    head = _HEADER.pack(_MAGIC, _VERSION, len(table)) + table
    yield head.ljust(_aligned(len(head)), b"\0")
    for gap, tensor in zip(gaps, tensors.values(), strict=True):
        yield bytes(gap)
        yield from pieces(tensor)


def decode(file: BinaryIO) -> Burnpack:
    size, _ = file.seek(0, os.SEEK_END), file.seek(0)
    entries, metadata = _read_table(file, size)
    spans = {name: checked_sizes(repr(name), x["data_offsets"], 2) for name, x in entries.items()}
    base = _start_of_data(file, size, list(spans.values()), metadata)
    tensors, reached = {}, 0
    for name in sorted(spans, key=spans.__getitem__):
        start, end = spans[name]
        if not reached <= start <= end <= size - base:
            raise ValueError(
                f"it puts {name!r} at bytes {base + start:,} to {base + end:,} of {size:,}, which "
                "are past the end or already taken"
            )
        file.seek(base + start)
        data, entry, reached = bytearray(end - start), entries[name], end
        file.readinto(data)  # type: ignore[attr-defined]
        tensors[name] = burn_dtypes.decode(name, data, entry["shape"], entry["dtype"])
    ids = {name: entry["param_id"] for name, entry in entries.items() if "param_id" in entry}
    return Burnpack(tensors, ids, metadata)


def _read_table(file: BinaryIO, size: int) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the entry of each tensor, and the metadata."""
    magic, version, length = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version > _VERSION:
        raise ValueError(f"it starts with {magic!r} and version {version}, not {_MAGIC!r} and 1")
    if length > min(size - _HEADER.size, _MAX_TABLE_BYTES):
        raise ValueError(f"its header claims a table of {length:,} bytes, in a file of {size:,}")
    table = checked_dict("its table", cbor.loads(file.read(length)), "tensors")
    entries = checked_dict("its list of tensors", table["tensors"])
    for name, entry in entries.items():
        checked_dict(repr(name), entry, "dtype", "shape", "data_offsets")
    metadata = checked_dict("its metadata", table.get("metadata", {}))
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    return entries, metadata


def _start_of_data(
    file: BinaryIO, size: int, spans: list[tuple[int, ...]], metadata: Mapping[str, str]
) -> int:
    """`file` is at the end of the table.

    The size alone does not tell: an aligned file that is cut short may have an unaligned one's.
    """
    here = file.tell()
    is_from_0_19 = metadata.get("version", "").startswith("0.19.")
    looks_aligned = not any(file.read(_aligned(here) - here)) and all(
        start == _aligned(start) for start, _ in spans
    )
    unaligned_size = here + max((end for _, end in spans), default=0)
    if size == unaligned_size and (is_from_0_19 or not looks_aligned):
        return here
    if not looks_aligned:
        raise ValueError(
            f"its tensors are not aligned, as Burn 0.19 wrote them, but then it should have "
            f"{unaligned_size:,} bytes, and it has {size:,}"
        )
    return _aligned(here)


def write(
    path: Path, tensors: Tensors, layout: str | None, constants: Constants | None = None
) -> None:
    large, marks = packed(constants or {})
    tensors = {**tensors, **large}
    metadata = marked(tensors, {"format": "burnpack", "layout": layout or "unknown", **marks})
    write_atomically(path, encode(tensors, {}, metadata))


def read(path: Path) -> Contents:
    with parse_errors(path, "a Burnpack file"), path.open("rb") as file:
        tensors, _, metadata = decode(file)
        check_marks(path, tensors, metadata)
        layout = metadata.get("layout", "burn") if metadata.get("producer") == "burnjax" else "burn"
        constants = unpacked(tensors, metadata)
        return Contents(tensors, None if layout == "unknown" else layout, constants=constants)
