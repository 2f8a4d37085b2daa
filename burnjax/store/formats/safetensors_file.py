"""Safetensors files, whole or in shards."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from burnjax._utils.files import parse_errors, write_atomically
from burnjax.core.records import Record
from burnjax.store.formats.contents import Contents, check_marks, marked


def write_tensors(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    # safetensors writes a non-contiguous array wrongly, and raises nothing.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    content = safetensors.numpy.save(contiguous, marked(contiguous, metadata))
    # It also orders the metadata at random, but equal weights should give equal files.
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    write_atomically(path, content[:8], text.ljust(size), memoryview(content)[8 + size :])


def read_tensors(path: Path) -> tuple[Record, dict[str, str]]:
    """Return the tensors and the metadata."""
    with parse_errors(path, "a safetensors file"):
        path.open("rb").close()  # For the system's own word on a missing file or a folder.
        # A memory map would hold the file's pages besides the arrays.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
        check_marks(path, tensors, metadata)
        return tensors, metadata


def write(path: Path, contents: Contents) -> None:
    marks = {} if contents.layout is None else {"layout": contents.layout}
    # Hugging Face's libraries refuse a file without this.
    write_tensors(
        path, contents.tensors, marks | ({"format": "pt"} if marks == {"layout": "pytorch"} else {})
    )


def read(path: Path) -> Contents:
    tensors, metadata = read_tensors(path)
    own = metadata.get("layout") if metadata.get("producer") == "burnjax" else None
    return Contents(
        tensors, own or {"pt": "pytorch", "flax": "flax"}.get(metadata.get("format", ""))
    )


def read_shards(index: Path) -> Contents:
    with parse_errors(index, "an index of safetensors shards"):
        homes: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
        tensors: Record = {}
        layouts = set()
        for name in dict.fromkeys(homes.values()):
            if Path(name).name != name:
                raise ValueError(f"it names {name!r}, but shards should lie beside it")
            shard = read(index.with_name(name))
            listed = {tensor for tensor, home in homes.items() if home == name}
            if differing := listed ^ shard.tensors.keys():
                raise ValueError(f"it and {name} disagree about {min(differing)!r}")
            tensors |= shard.tensors
            layouts.add(shard.layout)
        return Contents(tensors, layouts.pop() if len(layouts) == 1 else None)
