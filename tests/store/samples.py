"""Small files in each format, for the tests and as the fuzzer's seeds."""

import argparse
import collections
import gzip
import io
import json
import struct
import zipfile

import cbor2
import jax.numpy as jnp
import msgpack
import numpy as np
from flax import serialization

from burnjax.store.files import writer_for
from burnjax.store.formats import burn_dtypes
from tests.helpers import normal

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
        return writer_for(path)(path, TENSORS, "burn", {})
    if path.suffix in (".pt", ".bin"):
        return torch_save(path, _use_new_zipfile_serialization=path.suffix == ".pt")
    if path.suffix == ".msgpack":
        return path.write_bytes(serialization.msgpack_serialize({"params": dict(TENSORS)}))
    if ".mpk" in path.name:
        content = msgpack.packb(burn_record(as_bytes))
    else:
        content = json.dumps(burn_record(lambda array: as_bytes(array, list))).encode()
    return path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def save_checkpoint(path, **options):
    """Save weights beside all else that training scripts keep, and return the weights."""
    import torch

    model = torch.nn.Linear(2, 3)
    model.load_state_dict({"weight": torch.tensor(normal(3, 2)), "bias": torch.tensor(normal(3))})
    model.weight.note = "A Parameter with attributes is pickled differently."
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    checkpoint = {
        "state_dict": model.state_dict(keep_vars=True),
        "views": collections.defaultdict(list, negated=torch._neg_view(torch.ones(2))),
        "uint16": torch.tensor([65535], dtype=torch.uint16),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6]).state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(device=torch.device("cpu"), dtype=torch.float16, out=path),
        "device": torch.device("cpu"),
        "seen": {1, (2, "a")},
        "best": np.float64(0.5),
        "recent": collections.deque([np.arange(2), b"\xff", 2**3000]),
        "counts": {(0, 1): 2, torch.float16: 1, torch.int8: 2, None: 0.5, frozenset("a"): True},
    }
    torch.save(checkpoint, path, **options)
    weights = {f"state_dict.{name}": x.numpy() for name, x in model.state_dict().items()}
    return weights | {"views.negated": -np.ones(2, "f4"), "uint16": np.array([65535], "u2")}


def zipped(pickled, method=zipfile.ZIP_DEFLATED, **members):
    """The archive that `torch.save` would put around this pickle."""
    with zipfile.ZipFile(content := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, data in {"data.pkl": pickled, **members}.items():
            archive.writestr(f"x/{name}", data)
    return content.getvalue()


def unaligned_burnpack(tensors, **metadata):
    """A Burnpack as Burn 0.19 lays it out: the table and the tensors follow without padding."""
    entries, data = {}, b""
    for name, array in tensors.items():
        span = [len(data), len(data := data + array.tobytes())]
        dtype = "Bool" if array.dtype == bool else burn_dtypes.name_of(array.dtype)
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span, "param_id": 7}
    table = cbor2.dumps({"tensors": entries, "metadata": metadata})
    return b"NRUB" + struct.pack("<HI", 1, len(table)) + table + data
