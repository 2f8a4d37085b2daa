"""Saving costs at most one more copy of what is saved."""

import subprocess
import sys

import pytest

# tracemalloc misses XLA's buffers, so this reads the peak of a process of its own.
SAVE = """
import re, sys
from pathlib import Path
import jax, optax
from burnjax import Param, nn, store, train
from burnjax.train.checkpoint.format import Checkpoint, Position
from burnjax.train.distributed import DeviceMesh

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def print_copies(save, path):
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    save(path)
    print((status("VmHWM") - before) / path.stat().st_size)

weights = [jax.numpy.full((4096, 4096), float(i)) for i in range(int(sys.argv[1]))]
model = nn.Sequential([nn.Linear(Param(x)) for x in weights])
state = jax.block_until_ready(train.Step(train.regression, optax.sgd(0.1)).init(model))
print_copies(lambda path: store.save(model, path), Path("x.safetensors"))
print_copies(lambda path: store.save(model, path), Path("x.bpk"))
take = lambda: Checkpoint.take(state, Position({}), DeviceMesh(), None)
print_copies(lambda path: take().write(path, DeviceMesh()), Path("checkpoint.safetensors"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak memory from /proc.")
def test_a_record_or_a_checkpoint_takes_one_copy_at_most(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SAVE, "4"], cwd=tmp_path, text=True)
    *records, checkpoint = map(float, output.split())
    assert max(records) < 0.5
    assert checkpoint < 1.1
