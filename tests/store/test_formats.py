"""Each reader, on sound files and on damaged ones."""

import errno
import json
import struct
from pathlib import Path
from unittest import mock

import cbor2
import msgpack
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import settings

import burnjax as bj
from burnjax import store
from burnjax.store.formats import burnpack, cbor, safetensors_file
from tests.helpers import assert_trees_equal, needs_torch, normal
from tests.store.samples import TENSORS, burn_record, unaligned_burnpack, write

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
@pytest.mark.filterwarnings("ignore:.* has tensors inside")  # Damage may rename a class.
def test_a_damaged_file_is_refused_by_name_or_still_read(tmp_path, name):
    write(path := tmp_path / name)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(10 * settings().max_examples):
        assert read_or_refuse(path, content[: rng.integers(len(content))]) is None
        changed, at = bytearray(content), rng.integers(len(content))
        changed[at : at + rng.integers(3)] = rng.choice([rng.bytes(1), b"\xff" * 4, b"\x7f"])
        read_or_refuse(path, changed)


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [
        (TENSORS, {}),
        ({"a": normal(64), "b": normal(64, seed=1)}, {}),  # Its offsets happen to be aligned.
        ({"a": np.zeros(64, "f4"), "b": normal(64)}, {"version": "0.19.1"}),  # And look padded.
    ],
)
def test_an_unaligned_burnpack_of_burn_0_19_is_read(tmp_path, tensors, metadata):
    content = unaligned_burnpack(tensors, **metadata)
    assert_trees_equal(read_or_refuse(tmp_path / "x.bpk", content), tensors)


def test_cbor_is_written_as_the_library_writes_it():
    edges = [0, 23, 24, 255, 256, 2**16 - 1, 2**16, 2**32 - 1, 2**32, 2**64 - 1]
    table = {"sizes": edges * 3, "é" * 200: {"": []}}
    assert cbor.dumps(table) == cbor2.dumps(table)
    assert cbor.loads(cbor.dumps(table)) == table


def test_a_burnpack_of_the_wrong_length_is_never_read_shifted(tmp_path):
    tensors, path = {"a": normal(64)}, tmp_path / "x.bpk"
    aligned = b"".join(burnpack.encode(tensors, {}, {}))  # Like Burn's, it has no checksum.
    for missing in range(1, 257):
        assert read_or_refuse(path, aligned[:-missing]) is None
        assert read_or_refuse(path, unaligned_burnpack(tensors) + bytes(missing)) is None


@pytest.mark.parametrize(("code", "values"), [("F8_E4M3", [1.5, -2]), ("F8_E5M2", [1, -2])])
def test_float8_safetensors_load_into_floats(tmp_path, code, values):
    (path := tmp_path / "x.safetensors").write_bytes(one_tensor(code, [1, 2], b"\x3c\xc0"))
    model = store.load(bj.nn.Linear(bj.Param(normal(1, 2))), path)
    assert_trees_equal(model.weight.value, np.float32([values]))


def test_a_packed_dtype_is_named_and_not_called_damage(tmp_path):
    (path := tmp_path / "x.safetensors").write_bytes(one_tensor("F4", [2], b"\0"))
    with pytest.raises(bj.InputError, match=r"'weight' has the dtype 'F4'.* as floats\.$"):
        store.read(path)


def one_tensor(code, shape, data):
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"weight": entry}).encode()
    return struct.pack("<Q", len(header)) + header + data


def test_our_safetensors_are_the_librarys_byte_for_byte(tmp_path, monkeypatch):
    # The library orders the metadata at random, so there is one key.
    monkeypatch.setattr(safetensors_file, "marked", lambda tensors, metadata: metadata)
    dtypes = safetensors_file._DTYPES.values()
    tensors = {f"{name}{x}": np.ones((2, 3), x) for x in dtypes for name in ('ü"\n', "a")}
    safetensors_file.write_tensors(path := tmp_path / "x.safetensors", tensors, {"a": "é\t"})
    assert path.read_bytes() == safetensors.numpy.save(tensors, {"a": "é\t"})
    assert_trees_equal(store.read(path), tensors)


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    write(path := tmp_path / "x.safetensors")
    monkeypatch.setattr("mmap.mmap", mock.Mock(side_effect=OSError(errno.ENOMEM, "No room")))
    with pytest.raises(MemoryError, match=r"x\.safetensors"):
        store.read(path)


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_flipped_bit_in_our_own_files_is_noticed(tmp_path, name):
    write(path := tmp_path / name)
    content = bytearray(path.read_bytes())
    content[content.index(TENSORS["a.0"].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(bj.InputError, match="does not match its checksum"):
        store.read(path)


@pytest.mark.parametrize("name", ["v1.safetensors", "v1.bpk"])
def test_a_file_from_the_first_release_still_opens(name):
    """Never write these files again: they stand for those that users hold."""
    model = bj.nn.Sequential(
        bj.nn.Linear(bj.Param(np.zeros((2, 1)))), bj.nn.BatchNormConfig(1).init()
    )
    record = store.load(model, Path(__file__).parent / "released" / name).into_record()
    assert [array.ravel().tolist() for array in record.values()] == [[1, 2], [3], [4], [5], [6]]


def test_a_released_file_of_adapters_still_opens(key):
    model = bj.nn.apply_lora(bj.nn.Linear(bj.Param(np.eye(2))), 1, key=key)
    model = store.load(model, Path(__file__).parent / "released/0.2.0-adapters.safetensors")
    assert model.weight.value.tolist() == [[4, 4], [6, 9]]
