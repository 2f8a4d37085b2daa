"""Choosing a format by a file's name."""

import functools
from collections.abc import Callable
from pathlib import Path

from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.core.constants import Constants
from burnjax.store.formats import burn_record, burnpack, flax_file, pytorch_file, safetensors_file
from burnjax.store.formats.contents import Contents
from burnjax.store.formats.streaming import Tensors

Writer = Callable[[Path, Tensors, str | None, Constants], None]  # The third is the layout.


def _read_bin(path: Path) -> Contents:
    """Both Burn and Hugging Face call their files `.bin`."""
    with parse_errors(path, "a .bin file"), path.open("rb") as file:
        is_pytorch = file.read(2).startswith((b"PK", b"\x80"))
    if is_pytorch or not path.stat().st_size:
        return pytorch_file.read(path)
    return burn_record.refuse_bincode(path)


_map_safetensors = functools.partial(safetensors_file.read, maps=True)
_READERS: dict[str, Callable[[Path], Contents]] = {
    ".safetensors": _map_safetensors,
    ".bin.index.json": lambda index: safetensors_file.read_shards(index, pytorch_file.read),
    ".index.json": lambda index: safetensors_file.read_shards(index, _map_safetensors),
    ".bpk": burnpack.read,
    ".mpk": burn_record.read_msgpack,
    ".mpk.gz": burn_record.read_msgpack,
    ".json": burn_record.read_json,
    ".json.gz": burn_record.read_json,
    ".pt": pytorch_file.read,
    ".pth": pytorch_file.read,
    ".pt.tar": pytorch_file.read,  # PyTorch's examples name them so, but they are not tar files.
    ".pth.tar": pytorch_file.read,
    ".ckpt": pytorch_file.read,
    ".bin": _read_bin,
    ".bin.gz": burn_record.refuse_bincode,
    ".msgpack": flax_file.read,
}
_WRITERS: dict[str, Writer] = {
    ".safetensors": safetensors_file.write,
    ".bpk": burnpack.write,
}


def read_file(path: Path) -> Contents:
    """The tensors may be read-only views of the file, so copy those that are to last."""
    for suffix, read in _READERS.items():
        if path.name.lower().endswith(suffix):
            return read(path)
    raise InputError(
        f"Got the file {path}, but expected a name that ends in {', '.join(_READERS)}."
    )


def writer_for(path: Path) -> Writer:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(
            f"Cannot write {path}: expected a name that ends in {' or '.join(_WRITERS)}. For "
            "PyTorch or Flax, save a .safetensors file with that layout."
        )
    return _WRITERS[path.suffix.lower()]
