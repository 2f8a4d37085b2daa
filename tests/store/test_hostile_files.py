"""Small files that would cost much, and malformed ones, are refused with the reason."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile

import cbor2
import msgpack
import pytest

import burnjax as bj
from burnjax import store
from tests.store.samples import burn_record, zipped

UNDER_A_CAP = """
import resource, sys
from burnjax import InputError, data, store
read, load_idx = store.read, data.load_idx
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[1]), used + int(sys.argv[1])))
for path in sys.argv[2:]:
    try:
        load_idx(".") if "idx" in path else read(path)
    except InputError as error:
        print(error)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Caps memory by /proc and rlimit.")


def assert_refused_under_a_cap(folder, files, megabytes):
    for name, (content, _) in files.items():
        (folder / name).write_bytes(content)
    (folder / "train-labels-idx1-ubyte").touch()
    command = [sys.executable, "-c", UNDER_A_CAP, str(megabytes * 10**6), *files]
    lines = subprocess.check_output(command, cwd=folder, text=True, timeout=100).splitlines()
    for line, (name, (_, message)) in zip(lines, files.items(), strict=True):
        assert name in line
        assert message in line


def burnpack(table):
    table = table if isinstance(table, bytes) else cbor2.dumps(table)
    return (b"NRUB\1\0" + struct.pack("<I", len(table)) + table).ljust(256, b"\0")


def gzipped(head, unit, millions):
    return gzip.compress(head) + gzip.compress(unit * 10**6) * millions


def msgpack_array(length):
    return b"\xdd" + struct.pack(">I", length)


DOUBLED = b"q\0h\0\x86"  # Replaces the top of a pickle's stack, x, by (x, x).


@pytest.mark.slow
@on_linux
def test_false_claims_and_costly_keys_are_refused_under_a_memory_cap(tmp_path):
    huge = {"tensors": {"a": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}}
    images = struct.pack(">4I", 0x803, *[2**20] * 3)
    files = {
        "a.safetensors": (struct.pack("<Q", 2**40) + b"{}", "header"),
        "a.bpk": (b"NRUB\1\0\xff\xff\xff\xff", "claims a table"),
        "b.bpk": (burnpack(huge), "past the end"),
        "a.mpk": (msgpack_array(2**31 - 1), "claims 2,147,483,648 values"),
        "a.msgpack": (msgpack_array(2**31 - 1), "claims 2,147,483,648 values"),
        "a.mpk.gz": (gzipped(b"", b"\0", 200), "expands past the limit"),
        "maps.mpk.gz": (gzipped(msgpack_array(60 * 10**6), b"\x80", 60), "expands to more than"),
        "maps.json.gz": (gzipped(b"[", b"{},", 20), "expands to more than"),
        "a.json": (b"[" * 100_000, "nested too deeply"),
        "a.pt": (b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        "b.pt": (b"\x80\x02Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
        "deep_key.pt": (zipped(b"})" + b"\x85" * 300_000 + b"Ns."), "dict key that is too large"),
        "wide_key.pt": (zipped(b"})" + DOUBLED * 60 + b"Ns."), "dict key that is too large"),
        "deep_member.pt": (zipped(b"\x8f()" + b"\x85" * 200_000 + b"\x90."), "nested over 100"),
        "train-images-idx3-ubyte.gz": (gzipped(images, b"\0", 400), "expands past the limit"),
    }
    assert_refused_under_a_cap(tmp_path, files, megabytes=300)


@on_linux
@pytest.mark.slow
def test_millions_of_tiny_values_are_refused_under_a_memory_cap(tmp_path):
    count = 20 * 10**6
    files = {
        "maps.mpk": (msgpack_array(count) + b"\x80" * count, "maps and lists"),
        "maps.msgpack": (msgpack_array(count) + b"\x80" * count, "maps and lists"),
        "maps.json": (b"[" + b"{}," * count + b"{}]", "maps and lists"),
        "maps.bpk": (burnpack(b"\x9a" + struct.pack(">I", count) + b"\xa0" * count), "values"),
        "maps.pt": (zipped(b"}" * count + b"."), "steps to read"),
    }
    assert_refused_under_a_cap(tmp_path, files, megabytes=400)


def record(**tensor):
    return json.dumps(burn_record(lambda _: tensor, tensor.pop("floats", "f32"))).encode()


def entry(**changes):
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    return burnpack({"tensors": {"a": empty | changes}})


STORAGE = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\1tQ"


def tensor(arguments):
    pickled = b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR."
    return zipped(pickled, **{"data/0": bytes(4)})


MALFORMED = [
    ("x.pt", zipped(b"]q\0h\0a."), "holds itself"),
    ("x.pt", zipped(b"(" + b"N" * 5000 + b"t" + DOUBLED * 60 + b"."), "repeats over"),
    ("x.pt", zipped(b"a."), "APPEND at byte 0 of its pickle lacks an operand"),
    ("x.pt", zipped(b"K\1)R."), "int in place of a class or function"),
    ("x.pt", zipped(b"N.", zipfile.ZIP_BZIP2), "compressed, but not with deflate"),
    ("x.pt", zipped(b"N.").replace(b"PK\1\2\x14\3\x14", b"PK\1\2\x14\3\x54"), "version 8.4"),
    ("x.pt", zipped(b"N.", **{"constants.pkl": b""}), "TorchScript"),
    ("x.pt", tensor(STORAGE), "lacks a storage, offset, shape or strides"),
    ("x.pt", tensor(b"NK\0))"), "storage of an unknown kind"),
    ("x.pt", tensor(STORAGE + b"K\0)" + DOUBLED * 60 + b")"), "in place of at most 64 sizes"),
    ("x.pt", tensor(STORAGE + b"K\0K\1\x85)"), r"has \(\) in place of 1 sizes"),
    ("x.bpk", burnpack([]), r"its table is \[\], but should be a map"),
    ("x.bpk", burnpack(b"\x81" * 200), "100 levels"),
    ("x.bpk", burnpack(cbor2.CBORTag(35, "(a*)*")), "CBOR tag"),
    ("x.bpk", burnpack({(1, 2): 3}), "not as text"),
    ("x.bpk", burnpack({"tensors": {}, "metadata": {"burnjax_format": 2}}), "not all text"),
    ("x.bpk", entry(data_offsets=[0]), "in place of 2 sizes"),
    ("x.bpk", entry(dtype={"Bool": []}), "quantized or unknown"),
    ("x.bpk", entry(shape=[0, 2**63]), "no array can have"),
    ("x.mpk", b"", "ends in the middle of a value"),
    ("x.mpk", b"\xc1", "is not MessagePack"),
    ("x.mpk", b"\x91" * 2000 + b"\0", "nested too deeply"),
    ("x.mpk", msgpack.packb(burn_record(lambda _: None)), "'a.0' is None, but should be a map"),
    ("x.json", record(bytes=[256], shape=[1], dtype="U8"), "not numbers from 0 to 255"),
    ("x.json", record(bytes=2**40, shape=[1], dtype="U8"), "not numbers from 0 to 255"),
    ("x.json", record(value=[2**70], shape=[1]), "does not hold the 1 numbers"),
    ("x.json", record(value=[1e300], shape=[1]), "does not fit float32"),
    ("x.json", record(value=[-1], shape=[1], floats="f16"), "does not fit uint16"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), MALFORMED, ids=[f"{x[0]}: {x[2]}" for x in MALFORMED]
)
def test_a_malformed_file_is_refused_with_the_reason(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bj.InputError, match=message) as raised:
        store.read(tmp_path / name)
    assert name in str(raised.value)
