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

from burnjax._utils.files import max_expanded_bytes, parse_errors, too_large
from burnjax.core import InputError
from burnjax.core.dtypes import convert
from burnjax.store.formats import burn_dtypes
from burnjax.store.formats.contents import Contents, named_leaves
from burnjax.store.formats.guards import check_json, check_msgpack, checked_dict, checked_shape

_CHUNK_BYTES = 2**20


def read_msgpack(path: Path) -> Contents:
    with parse_errors(path, "a Burn MessagePack record"), _opened(path) as file:
        check_msgpack(path, file.read())
        size, _ = file.tell(), file.seek(0)
        unpacker = msgpack.Unpacker(file, read_size=min(size, _CHUNK_BYTES), max_buffer_size=size)
        try:
            record = unpacker.unpack()
        except msgpack.StackError:
            raise RecursionError from None
        except ValueError:
            raise ValueError(
                "it has a key that is not text, or a value of a type that Burn never writes"
            ) from None
        return _contents(record)


def read_json(path: Path) -> Contents:
    with parse_errors(path, "a Burn JSON record"), _opened(path) as file:
        check_json(path, file.read())
        file.seek(0)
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
    settings = checked_dict("its metadata", record["metadata"])
    return Contents({name: _tensor(name, each["param"], settings) for name, each in params}, "burn")


def _tensor(name: str, tensor: Any, settings: dict[str, Any]) -> NDArray[Any]:
    if "value" in checked_dict(repr(name), tensor, "shape"):
        floats = str(settings["float"]).split("::")[-1]
        return _listed_tensor(name, tensor["value"], checked_shape(name, tensor["shape"]), floats)
    data = checked_dict(repr(name), tensor, "bytes", "dtype").pop("bytes")
    try:
        data = bytearray(data if isinstance(data, bytes) else iter(data))
    except (TypeError, ValueError):
        raise ValueError(f"the bytes of {name!r} are not numbers from 0 to 255") from None
    return burn_dtypes.decode(name, data, tensor["shape"], tensor["dtype"])


def _listed_tensor(name: str, listed: Any, shape: tuple[int, ...], floats: str) -> NDArray[Any]:
    """Before Burn 0.14 a tensor was a list of numbers, with no dtype of its own."""
    size = math.prod(shape)
    has_numbers = isinstance(listed, list) and set(map(type, listed)) <= {float, int, bool}
    if not has_numbers or len(listed) != size or (values := np.array(listed)).dtype == object:
        raise ValueError(f"{name!r} does not hold the {size:,} numbers of its shape")
    values, advice = values.reshape(shape), f"The record's floats are {floats!r:.20}."
    if values.dtype.kind == "f":
        return convert(values, np.float64 if floats == "f64" else np.float32, repr(name), advice)
    if values.dtype.kind == "i" and floats in ("f16", "bf16"):  # These are written as their bits.
        bits = convert(values, np.uint16, repr(name), advice)
        return bits.view(np.float16 if floats == "f16" else jnp.bfloat16)
    return values
