"""Each reader, on sound files and on damaged ones."""

import gzip
import json
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import cbor2
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from hypothesis import settings

import burnjax as bj
from burnjax import store
from burnjax.store.files import writer_for
from burnjax.store.formats import burn_dtypes
from burnjax.store.formats.contents import Contents
from tests.helpers import assert_trees_equal, needs_torch, normal

TENSORS = {
    "a.0": normal(3, 2).T,
    "a.1": normal(2).astype(jnp.bfloat16),
    "half": normal(0, 2).astype(np.float16),
    "double": np.array(1.5),
    "count": np.array([2**40, -1]),
    "flag": np.array([True, False]),
}


def burn_record(tensor, floats="f32"):
    params = {name: {"id": "0", "param": tensor(array)} for name, array in TENSORS.items()}
    item = {"a": [params.pop("a.0"), params.pop("a.1"), None], "act": {"Relu": None}, **params}
    return {"metadata": {"float": floats}, "item": item, "_b": []}


def as_bytes(array, wrap=bytes):
    dtype = burn_dtypes.name_of(array.dtype)
    return {"bytes": wrap(array.tobytes()), "shape": array.shape, "dtype": dtype}


def torch_save(path, **options):
    import torch

    tensors = {name: torch.tensor(x) for name, x in TENSORS.items() if name != "a.1"}
    tensors["a.0"] = torch.nn.Parameter(torch.tensor(np.pad(TENSORS["a.0"].T, 1))[1:-1, 1:-1].T)
    tensors["a.1"] = torch.tensor(np.float32(TENSORS["a.1"])).bfloat16()
    torch.save({**tensors, "epoch": 3}, path, **options)


def write(path):
    if path.name in ("x.safetensors", "x.bpk"):
        return writer_for(path)(path, Contents(TENSORS, "burn"))
    if path.suffix in (".pt", ".bin"):
        return torch_save(path, _use_new_zipfile_serialization=path.suffix == ".pt")
    if path.suffix == ".msgpack":
        return path.write_bytes(serialization.msgpack_serialize({"params": dict(TENSORS)}))
    if ".mpk" in path.name:
        content = msgpack.packb(burn_record(as_bytes))
    else:
        content = json.dumps(burn_record(lambda array: as_bytes(array, list))).encode()
    return path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


NAMES = ["x.safetensors", "x.bpk", "x.mpk", "x.mpk.gz", "x.json", "x.json.gz", "x.msgpack"]
every_format = pytest.mark.parametrize(
    "name", [*NAMES, *(pytest.param(name, marks=needs_torch) for name in ("x.pt", "x.bin"))]
)


@every_format
def test_each_dtype_is_read_exactly(tmp_path, name):
    write(tmp_path / name)
    assert_trees_equal(store.read(tmp_path / name), TENSORS)


@pytest.mark.parametrize(("floats", "values"), [("f32", [1.5, -2.0]), ("f16", [0x3E00, 0xC000])])
def test_a_record_from_before_burn_0_14(tmp_path, floats, values):
    record = burn_record(lambda _: {"value": values, "shape": [1, 2]}, floats)
    (tmp_path / "x.mpk").write_bytes(msgpack.packb(record))
    assert store.read(tmp_path / "x.mpk")["a.1"].tolist() == [[1.5, -2]]


def test_shards_are_read_by_their_index(tmp_path):
    for name in "ab":
        safetensors.numpy.save_file({name: normal(2)}, tmp_path / f"{name}.safetensors")
    index, homes = tmp_path / "model.safetensors.index.json", {x: f"{x}.safetensors" for x in "ab"}
    index.write_text(json.dumps({"weight_map": homes}))
    assert list(store.read(index)) == ["a", "b"]
    for change, message in [({"c": "a.safetensors"}, "about 'c'"), ({"c": "../c"}, "beside it")]:
        index.write_text(json.dumps({"weight_map": homes | change}))
        with pytest.raises(bj.InputError, match=message):
            store.read(index)


def read_or_refuse(path, content):
    path.write_bytes(content)
    try:
        return store.read(path)
    except bj.InputError as error:
        message = str(error)
    assert str(path) in message
    return None


@every_format
def test_a_damaged_file_is_refused_by_name_or_still_read(tmp_path, name):
    write(path := tmp_path / name)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(10 * settings().max_examples):
        assert read_or_refuse(path, content[: rng.integers(len(content))]) is None
        changed, at = bytearray(content), rng.integers(len(content))
        changed[at : at + rng.integers(3)] = rng.choice([rng.bytes(1), b"\xff" * 4, b"\x7f"])
        read_or_refuse(path, changed)


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_flipped_bit_in_our_own_files_is_noticed(tmp_path, name):
    write(path := tmp_path / name)
    content = bytearray(path.read_bytes())
    content[content.index(TENSORS["a.0"].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(bj.InputError, match="does not match its checksum"):
        store.read(path)


def zipped(path, content, **more):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in {"data.pkl": content, **more}.items():
            archive.writestr(f"x/{name}", data)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


UNDER_A_CAP = """
import resource, sys
from burnjax import InputError, store
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
for path in sys.argv[1:]:
    try:
        store.read(path)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Caps the memory through /proc and rlimit.")
def test_false_claims_are_refused_under_a_memory_cap(tmp_path):
    huge = {"tensors": {"a": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}}
    table = cbor2.dumps(huge)
    files = {
        "a.safetensors": (struct.pack("<Q", 2**40) + b"{}", "header"),
        "a.bpk": (b"NRUB\1\0\xff\xff\xff\xff", "claims a table"),
        "b.bpk": (b"NRUB\1\0" + struct.pack("<I", len(table)) + table, "past the end"),
        "a.mpk": (b"\xdd\x7f\xff\xff\xff", "exceeds max_array_len"),
        "a.msgpack": (b"\xdd\x7f\xff\xff\xff", "exceeds max_array_len"),
        "a.mpk.gz": (gzip.compress(bytes(2**20)) * 2000, "expands past the limit"),
        "a.json": (b"[" * 100_000, "recursion"),
        "a.pt": (b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        "b.pt": (b"\x80\x02Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
        "c.pt": (None, "runs no code"),
    }
    zipped(tmp_path / "c.pt", pickle.dumps(Toucher(tmp_path / "touched")))
    for name, (content, _) in files.items():
        if content:
            (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", UNDER_A_CAP, *files]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60).splitlines()
    for line, (name, (_, message)) in zip(lines, files.items(), strict=True):
        assert name in line
        assert message in line
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["v1.safetensors", "v1.bpk"])
def test_a_file_from_the_first_release_still_opens(name):
    """Never write these files again: they stand for those that users hold."""
    model = bj.nn.Sequential(
        bj.nn.Linear(bj.Param(np.zeros((2, 1)))), bj.nn.BatchNormConfig(1).init()
    )
    record = store.load(model, Path(__file__).parent / "released" / name).into_record()
    assert [array.ravel().tolist() for array in record.values()] == [[1, 2], [3], [4], [5], [6]]
