"""The format version and the checksum, in the metadata of each file that burnjax writes."""

import functools
import zlib
from collections.abc import Mapping
from pathlib import Path

from burnjax.core import InputError
from burnjax.store.formats.streaming import Tensors, pieces

FORMAT_VERSION = 1
_VERSION_KEY, _CHECKSUM_KEY = "burnjax_format", "burnjax_crc32"


def marked(tensors: Tensors, metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata with burnjax's version and a checksum, sorted."""
    marks = {"producer": "burnjax", _VERSION_KEY: str(FORMAT_VERSION), **metadata}
    return dict(sorted({**marks, _CHECKSUM_KEY: checksum(tensors, marks)}.items()))


def check_marks(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> None:
    version = metadata.get(_VERSION_KEY, str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version:.20}, but this burnjax reads version "
            f"{FORMAT_VERSION}. Upgrade burnjax."
        )
    marks = dict(metadata)
    if (stated := marks.pop(_CHECKSUM_KEY, None)) and stated != checksum(tensors, marks):
        raise InputError(
            f"{path} does not match its checksum, so it is damaged. If another program changed it "
            f"on purpose, remove {_CHECKSUM_KEY!r} from its metadata."
        )


def checksum(tensors: Tensors, metadata: Mapping[str, str] = {}) -> str:
    """Return one of the names, dtypes, shapes and values. It fetches one array at a time."""
    crc = 0
    for key in sorted(metadata):
        crc = zlib.crc32(f"{key}={metadata[key]}\n".encode(), crc)
    for name in sorted(tensors):
        tensor = tensors[name]
        crc = zlib.crc32(f"{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode(), crc)
        crc = functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces(tensor), crc)
    return f"{crc:08x}"
