"""Burn's records: one tree, as MessagePack or JSON, gzipped or not."""

import gzip
import io
import json
import math
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import msgpack
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.store.formats import burn_dtypes
from burnjax.store.formats.contents import (
    Contents,
    checked_sizes,
    max_expanded_bytes,
    named_leaves,
    too_large,
)

_CHUNK_BYTES = 2**20


def read_msgpack(path: Path) -> Contents:
    with parse_errors(path, "a Burn MessagePack record"), _opened(path) as file:
        size, _ = file.seek(0, io.SEEK_END), file.seek(0)
        # No list, string or tensor can be longer than the file, whatever its header claims.
        unpacker = msgpack.Unpacker(
            file, read_size=min(size, _CHUNK_BYTES), max_buffer_size=size or 1
        )
        return _contents(unpacker.unpack())


def read_json(path: Path) -> Contents:
    with parse_errors(path, "a Burn JSON record"), _opened(path) as file:
        return _contents(json.load(file))


def refuse_bincode(path: Path) -> Contents:
    raise InputError(
        f"{path} is a Burn bincode record, which has no tensor names, and so can be read only by "
        "the Rust program that defines its model. There, load it with its BinFileRecorder, and "
        "save the model with BurnpackStore (.bpk) or NamedMpkFileRecorder (.mpk)."
    )


def _opened(path: Path) -> BinaryIO:
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    expanded, limit = io.BytesIO(), max_expanded_bytes(path)
    with gzip.open(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            if expanded.tell() + expanded.write(chunk) > limit:
                raise too_large(path)
    expanded.seek(0)
    return expanded


def _contents(record: Any) -> Contents:
    if not isinstance(record, dict) or not {"metadata", "item"} <= record.keys():
        raise ValueError("it has no 'metadata' and 'item' at its top")
    params = named_leaves(
        record["item"], lambda x: isinstance(x, dict) and x.keys() == {"id", "param"}
    )
    settings = record["metadata"]
    return Contents({name: _tensor(name, each["param"], settings) for name, each in params}, "burn")


def _tensor(name: str, tensor: Any, settings: Any) -> NDArray[Any]:
    if "bytes" in tensor:
        if not isinstance(tensor["bytes"], bytes | list):
            raise ValueError(f"{name!r} has {tensor['bytes']!r:.40} for its bytes")
        return burn_dtypes.decode(
            name, bytearray(tensor.pop("bytes")), tensor["shape"], tensor["dtype"]
        )

    # Before Burn 0.14 a tensor was a list of numbers, with no dtype of its own.
    shape, listed = checked_sizes(name, tensor["shape"]), tensor["value"]
    if len(listed) != math.prod(shape) or not set(map(type, listed)) <= {float, int, bool}:
        raise ValueError(f"{name!r} does not hold the {math.prod(shape):,} numbers of its shape")
    values, floats = np.array(listed).reshape(shape), str(settings["float"]).split("::")[-1]
    if values.dtype.kind == "f":
        return values.astype(np.float64 if floats == "f64" else np.float32)
    if values.dtype.kind == "i" and floats in ("f16", "bf16"):  # These are written as their bits.
        return (
            np.array(listed, np.uint16)
            .view(np.float16 if floats == "f16" else jnp.bfloat16)
            .reshape(shape)
        )
    return values
