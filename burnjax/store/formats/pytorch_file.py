"""What `torch.save` writes, read without PyTorch and without running any code from the file.

The unpickler knows a few names, and gives inert stand-ins for them. Arrays are made only
afterwards, from sizes that have been checked.
"""

import collections
import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.store.formats.contents import (
    Contents,
    checked_sizes,
    from_bytes,
    max_expanded_bytes,
    named_leaves,
    too_large,
)

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 32 * 2**20
_MAX_REPEATED_VALUES = 2**24  # A stride of 0 lets a few bytes claim any shape.
_DTYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Storage(NamedTuple):
    key: str
    kind: str
    length: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: Any
    strides: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        start = file.tell()
        content = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
        _check_opcodes(content)
        file.seek(start + content.tell())
        content.seek(0)
        super().__init__(content)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # The functions are new each time, because a pickle can set attributes on them.
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch", "Size":
                return lambda sizes: sizes
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *rest: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return name
        raise InputError(
            f"{self._path} names {f'{module}.{name}':.100}, but burnjax reads only tensors and "
            "plain containers, and runs no code from a file. If you trust it, load it in PyTorch "
            "and save just the weights: torch.save(model.state_dict(), path)."
        )

    def persistent_load(self, saved_id: Any) -> _Storage:
        tag, kind, key, _, length, *view = saved_id
        if tag != "storage" or kind not in _DTYPES or any(view) or type(length) is not int:
            raise ValueError("it holds a storage of an unknown kind")
        return self.storages.setdefault(str(key), _Storage(str(key), kind, length))


def _check_opcodes(content: BinaryIO) -> None:
    """Read to the end of one pickle. The unpickler itself allocates whatever a length claims."""
    for number, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        is_wild = opcode.name.endswith("PUT") and argument > number  # type: ignore[operator]
        if is_wild or opcode.name.startswith("EXT"):
            raise ValueError(f"its pickle has the instruction {opcode.name} {argument}")


def read(path: Path) -> Contents:
    with parse_errors(path, "a PyTorch file"), path.open("rb") as file:
        is_zip, _ = file.read(2) == b"PK", file.seek(0)
        tree, fetch = _read_zip(path, file) if is_zip else _read_legacy(path, file)
        storages: dict[_Storage, NDArray[Any]] = {}
        tensors = {}
        for name, tensor in named_leaves(tree, lambda value: isinstance(value, _Tensor)):
            if (storage := tensor.storage) not in storages:
                storages[storage] = from_bytes(
                    name, fetch(storage.key), [storage.length], _DTYPES[storage.kind]
                )
            tensors[name] = _view(name, storages[storage], tensor)
        return Contents(tensors, "pytorch")


def _read_zip(path: Path, file: BinaryIO) -> tuple[Any, Callable[[str], Any]]:
    archive = zipfile.ZipFile(file)
    if sum(entry.file_size for entry in archive.infolist()) > max_expanded_bytes(path):
        raise too_large(path)
    names = archive.namelist()
    folder = names[0].partition("/")[0]

    def member(name: str) -> bytes:
        entry = archive.getinfo(f"{folder}/{name}")
        with archive.open(entry) as content:
            return content.read(entry.file_size)  # Without a size, it would expand past its claim.

    if f"{folder}/byteorder" in names and member("byteorder") != b"little":
        raise ValueError("it comes from a big-endian machine")
    tree = _Unpickler(path, io.BytesIO(member("data.pkl"))).load()
    return tree, lambda key: member(f"data/{key}")


def _read_legacy(path: Path, file: BinaryIO) -> tuple[Any, Callable[[str], Any]]:
    """Before PyTorch 1.6: five pickles, and then each storage after its length."""
    if _Unpickler(path, file).load() != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle, and not from torch.save")
    for _ in ("protocol", "system"):
        _Unpickler(path, file).load()
    unpickler, data = _Unpickler(path, file), {}
    tree = unpickler.load()
    for key in _Unpickler(path, file).load():
        (length,) = struct.unpack("<Q", file.read(8))
        size = length * np.dtype(_DTYPES[unpickler.storages[key].kind]).itemsize
        data[key] = file.read(min(size, path.stat().st_size))
    return tree, data.__getitem__


def _view(name: str, storage: NDArray[Any], tensor: _Tensor) -> NDArray[Any]:
    shape, strides, (offset,) = (
        checked_sizes(name, sizes) for sizes in (tensor.shape, tensor.strides, [tensor.offset])
    )
    if math.prod(shape) == 0:
        return storage[:0].reshape(shape)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if last >= len(storage) or math.prod(shape) > max(len(storage), _MAX_REPEATED_VALUES):
        raise ValueError(f"{name!r} has the shape {shape!s:.60}, but only {len(storage):,} values")
    steps = [step * storage.itemsize for step in strides]
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8).data, offset * storage.itemsize, steps
    )
