"""Safetensors files, whole or in shards."""

import collections
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from burnjax._utils.files import parse_errors, write_atomically
from burnjax.core.constants import Constants
from burnjax.core.memory_maps import memory_map, release_pages
from burnjax.core.records import Record
from burnjax.store.formats.constants import packed, unpacked
from burnjax.store.formats.contents import Contents
from burnjax.store.formats.guards import unknown_dtype
from burnjax.store.formats.marks import check_marks, marked
from burnjax.store.formats.streaming import LazyTensor, Tensors, pieces

# In the order in which the safetensors library writes them: the widest first, so all are aligned.
_DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype(getattr(jnp, name))
    for code, name in {
        "U64": "uint64",
        "I64": "int64",
        "F64": "float64",
        "C64": "complex64",
        "F32": "float32",
        "U32": "uint32",
        "I32": "int32",
        "BF16": "bfloat16",
        "F16": "float16",
        "U16": "uint16",
        "I16": "int16",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "I8": "int8",
        "U8": "uint8",
        "BOOL": "bool_",
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA, _FROZEN_CHECKSUM = "__metadata__", "burnjax_frozen_crc32"


def write_tensors(
    path: Path | None, tensors: Mapping[str, Any], metadata: Mapping[str, str]
) -> None:
    """The library would build the whole file in memory, and order its metadata at random.

    Without a path, this only computes the tensors, in step with the process that writes them.
    """
    arrays = {
        name: x if isinstance(x, LazyTensor) else np.asarray(x) for name, x in tensors.items()
    }
    for name, array in arrays.items():
        if array.dtype not in _CODES or name == _METADATA:
            raise TypeError(f"A safetensors file cannot hold {name!r}, of dtype {array.dtype}.")
    header: dict[str, Any] = {_METADATA: marked(arrays, metadata)}
    names, end = sorted(arrays, key=lambda x: (list(_CODES).index(arrays[x].dtype), x)), 0
    for name in names:
        array = arrays[name]
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = itertools.chain.from_iterable(pieces(arrays[name]) for name in names)
    if path is None:
        collections.deque(data, maxlen=0)
    else:
        write_atomically(path, len(text).to_bytes(8, "little"), text, data)


def read_tensors(path: Path, maps: bool = False) -> tuple[Record, dict[str, str]]:
    """Return the tensors and the metadata. With `maps`, those are read-only views of the file."""
    with parse_errors(path, "a safetensors file"), path.open("rb") as file:
        # The library checks that the tensors fill the file, in order. It cannot return float8.
        with safetensors.safe_open(path, "numpy", backend="pread") as header:
            slices = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}
            metadata = header.metadata() or {}
        start, mapped = 8 + int.from_bytes(file.read(8), "little"), memory_map(file)
        tensors = {}
        for name, (code, shape) in entries.items():
            if code not in _DTYPES:
                raise unknown_dtype(repr(name), code)
            view: Any = np.ndarray(shape, _DTYPES[code], mapped, start)
            tensors[name], start = view if maps else view.copy(), start + view.nbytes
            release_pages()
        check_marks(path, tensors, metadata)
        return tensors, metadata


def write(
    path: Path | None,
    tensors: Tensors,
    layout: str | None,
    constants: Constants | None = None,
    frozen_checksum: str | None = None,
) -> None:
    large, marks = packed(constants or {})
    marks |= {} if layout is None else {"layout": layout}
    marks |= {} if frozen_checksum is None else {_FROZEN_CHECKSUM: frozen_checksum}
    # Hugging Face's libraries refuse a file without this.
    marks |= {"format": "pt"} if layout == "pytorch" else {}
    write_tensors(path, {**tensors, **large}, marks)


def read(path: Path, maps: bool = False) -> Contents:
    tensors, metadata = read_tensors(path, maps)
    own = metadata.get("layout") if metadata.get("producer") == "burnjax" else None
    layout = own or {"pt": "pytorch", "flax": "flax"}.get(metadata.get("format", ""))
    if layout is None and metadata.get("producer") == "burn":
        # Burn writes the same metadata through its adapter for PyTorch.
        return Contents(tensors, "burn", is_layout_certain=False)
    with parse_errors(path, "a safetensors file"):
        constants = unpacked(tensors, metadata)
    return Contents(tensors, layout, True, metadata.get(_FROZEN_CHECKSUM), constants)


def read_shards(index: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    with parse_errors(index, "an index of shards"):
        homes: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        tensors: Record = {}
        layouts = set()
        for name in dict.fromkeys(homes.values()):
            if Path(name).name != name:
                raise ValueError(f"it names {name!r}, but shards should lie beside it")
            shard = read_shard(index.with_name(name))
            listed = {tensor for tensor, home in homes.items() if home == name}
            if differing := listed ^ shard.tensors.keys():
                raise ValueError(f"it and {name} disagree about {min(differing)!r}")
            tensors |= shard.tensors
            layouts.add((shard.layout, shard.is_layout_certain))
        return Contents(tensors, *layouts.pop()) if len(layouts) == 1 else Contents(tensors, None)
