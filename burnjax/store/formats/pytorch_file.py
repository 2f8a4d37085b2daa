"""What `torch.save` writes, read without PyTorch and without running any code from the file.

The pickle is read as inert placeholders. Arrays are made only afterwards, from those that stand
for tensors, and from sizes that have been checked.
"""

import io
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from burnjax._utils.files import UnsupportedError, max_expanded_bytes, parse_errors, too_large
from burnjax.core import InputError
from burnjax.store.formats import inert_pickle
from burnjax.store.formats.contents import Contents, from_bytes, named_leaves
from burnjax.store.formats.guards import (
    brief,
    checked_shape,
    checked_sizes,
    read_exactly,
    unknown_dtype,
)
from burnjax.store.formats.inert_pickle import PERSISTENT_ID, Placeholder

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 32 * 2**20
_MAX_REPEATED_VALUES = 2**24  # A stride of 0 lets a few bytes claim any shape.
_STORAGE_DTYPES: dict[str, Any] = {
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
    "ComplexFloatStorage": np.complex64,
    "ComplexDoubleStorage": np.complex128,
    "UntypedStorage": np.uint8,
}
# These have no storage class. Their tensors name the dtype, and lie in an untyped storage.
_NEWER_DTYPES: dict[str, Any] = {
    f"torch.{name}": getattr(jnp, name)
    for name in (
        *("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz"),
        *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
}
_TENSORS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")

Fetch = Callable[[str], bytes]  # The content of a storage, by its key.


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    length: int


def read(path: Path) -> Contents:
    with parse_errors(path, "a PyTorch file"), path.open("rb") as file:
        is_zip, _ = file.read(2) == b"PK", file.seek(0)
        tree, fetch = _read_zip(path, file) if is_zip else _read_legacy(file)
        storages, tensors, left_out = _Storages(fetch), {}, {}
        seen: set[int] = set()
        for name, leaf in named_leaves(tree, lambda x: isinstance(x, Placeholder) and not x):
            if (call := _unwrapped(leaf)).name in _TENSORS:
                tensors[name] = _tensor(name, call, storages)
            elif list(_persistent_ids(call, seen)):
                left_out[name] = call.name
    if left_out:
        name, kind = next(iter(left_out.items()))
        message = (
            f"{path} has tensors inside {brief(kind)}{f' at {brief(name)}' * bool(name)}, but "
            "burnjax reads only dense tensors in dicts and lists, and runs no code from a file. "
            "To get them, load it in PyTorch if you trust it, and save just the weights: "
            "torch.save(model.state_dict(), path)."
        )
        if not tensors:
            raise InputError(message)
        warnings.warn(message, stacklevel=4)
    return Contents(tensors, "pytorch")


def _read_zip(path: Path, file: BinaryIO) -> tuple[Any, Fetch]:
    archive = zipfile.ZipFile(file)
    if sum(entry.file_size for entry in archive.infolist()) > max_expanded_bytes(path):
        raise too_large(path)
    folder = next(iter(archive.namelist()), "").partition("/")[0]
    entries = {x.filename.removeprefix(f"{folder}/"): x for x in archive.infolist()}
    if "constants.pkl" in entries:
        raise UnsupportedError(
            "it is a TorchScript program, but expected weights. If you trust it, save them: "
            "torch.save(torch.jit.load(path).state_dict(), new_path)."
        )

    def member(name: str) -> bytes:
        entry = entries[name]
        # zipfile sets no bound on what the other methods expand to.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{brief(name)} is compressed, but not with deflate")
        if entry.flag_bits & 1:
            raise ValueError(f"{brief(name)} is encrypted")
        if not 0 <= entry.header_offset <= path.stat().st_size - entry.compress_size:
            raise ValueError(f"it puts {brief(name)} outside the file")
        with archive.open(entry) as content:
            return content.read(entry.file_size)  # Without a size, it would expand past its claim.

    if "byteorder" in entries and member("byteorder") != b"little":
        raise ValueError("it comes from a big-endian machine")
    return _unpickle(io.BytesIO(member("data.pkl"))), lambda key: member(f"data/{key}")


def _read_legacy(file: BinaryIO) -> tuple[Any, Fetch]:
    """Before PyTorch 1.6: five pickles, and then each storage after its length."""
    if _unpickle(file) != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle, and not from torch.save")
    _protocol, system, tree, keys = (_unpickle(file) for _ in range(4))
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise ValueError("it comes from a big-endian machine")
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"it has {brief(keys)} in place of the keys of its storages")
    storages = [_storage("a tensor", each) for each in _persistent_ids(tree, set())]
    dtypes, data = {each.key: each.dtype for each in storages}, {}
    for key in keys:
        length = int.from_bytes(read_exactly(file, 8), "little")
        data[key] = read_exactly(file, length * dtypes[key].itemsize)
    return tree, data.__getitem__


def _unpickle(file: BinaryIO) -> Any:
    start = file.tell()
    # From memory, since reading a file allocates whatever a length claims.
    content = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    try:
        return inert_pickle.load(content)
    except ValueError:
        if content.tell() == _MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle goes on past {_MAX_PICKLE_BYTES:,} bytes") from None
        raise
    finally:
        file.seek(start + content.tell())


def _persistent_ids(root: Any, seen: set[int]) -> Iterator[Placeholder]:
    """Yield each reference to a storage that is anywhere below `root`, and not yet `seen`."""
    pending = [root]
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        pending += value.values() if isinstance(value, dict) else value
        if isinstance(value, Placeholder):
            pending += value.arguments, value.state
            if value.name == PERSISTENT_ID:
                yield value


def _unwrapped(call: Placeholder) -> Placeholder:
    """Return the tensor inside a Parameter or another subclass, and anything else as it is."""
    match call.arguments:
        case [Placeholder() as data, *_] if call.name in _PARAMETERS:
            call = data
    match call.arguments:
        case [Placeholder(name=name), _, tuple(arguments), _] if call.name in _SUBCLASSES:
            return Placeholder(name, arguments)
    return call


def _storage(name: str, reference: Any) -> _Storage:
    match reference:
        case Placeholder(
            arguments=[("storage", Placeholder() as kind, str(key), _, length, *view)]
        ):
            if (dtype := _STORAGE_DTYPES.get(kind.name.rpartition(".")[2])) is None:
                raise unknown_dtype(name, kind.name)
            if not any(view):
                return _Storage(key, np.dtype(dtype), *checked_sizes(name, [length], 1))
    raise ValueError(f"{name} is in a storage of an unknown kind")


class _Storages:
    """Reads each storage once, however many tensors are views of it."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._arrays: dict[tuple[str, bool, bool], NDArray[Any]] = {}

    def get(self, name: str, storage: _Storage, is_negated: bool, is_conjugate: bool) -> Any:
        if self._dtypes.setdefault(storage.key, storage.dtype) != storage.dtype:
            raise ValueError(f"{name!r} shares its storage with a tensor of another dtype")
        if (key := (storage.key, is_negated, is_conjugate)) not in self._arrays:
            values = from_bytes(name, self._fetch(storage.key), [storage.length], storage.dtype)
            if is_negated and storage.dtype == np.bool_:
                raise ValueError(f"{name!r} is a negated view of bools")
            values = values.conj() if is_conjugate and values.dtype.kind == "c" else values
            self._arrays[key] = -values if is_negated else values
        return self._arrays[key]


def _tensor(name: str, call: Placeholder, storages: _Storages) -> NDArray[Any]:
    if not 4 <= len(call.arguments) <= 8:
        raise ValueError(f"{name!r} lacks a storage, offset, shape or strides")
    reference, offset, shape, strides, *rest = call.arguments
    storage, rest = _storage(repr(name), reference), rest[2:]  # After requires_grad and the hooks.
    if call.name.endswith("_v3"):
        given = rest.pop(0) if rest else None
        if not isinstance(given, Placeholder) or given.name not in _NEWER_DTYPES:
            raise unknown_dtype(repr(name), given.name if isinstance(given, Placeholder) else given)
        dtype = np.dtype(_NEWER_DTYPES[given.name])
        storage = _Storage(storage.key, dtype, storage.length // dtype.itemsize)
    # PyTorch negates and conjugates a view lazily, by a bit that it saves beside the old values.
    bits = rest[0] if rest and isinstance(rest[0], dict) else {}
    values = storages.get(name, storage, bool(bits.get("neg")), bool(bits.get("conj")))
    return _view(name, values, offset, _size(shape), _size(strides))


def _size(sizes: Any) -> Any:
    is_size = isinstance(sizes, Placeholder) and sizes.name == "torch.Size" and sizes.arguments
    return sizes.arguments[0] if is_size else sizes


def _view(name: str, storage: NDArray[Any], offset: Any, shape: Any, strides: Any) -> NDArray[Any]:
    shape = checked_shape(name, shape)
    strides = checked_sizes(repr(name), strides, len(shape))
    (offset,) = checked_sizes(repr(name), [offset], 1)
    if math.prod(shape) == 0:
        return storage[:0].reshape(shape)
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if last >= len(storage) or math.prod(shape) > max(len(storage), _MAX_REPEATED_VALUES):
        raise ValueError(f"{name!r} has the shape {shape!s:.60}, but only {len(storage):,} values")
    # The stride of a dim of size 1 is arbitrary.
    steps = [
        step * storage.itemsize * (size > 1) for size, step in zip(shape, strides, strict=True)
    ]
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8).data, offset * storage.itemsize, steps
    )
