"""No process holds a model that it loads onto a mesh, or saves from one."""

import filecmp
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from burnjax import models

PROGRAM = """
import json, re, sys
from pathlib import Path
import jax
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]),
    cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1],
)
from burnjax import models

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

jax.devices()
before = status("VmRSS")
Path("/proc/self/clear_refs").write_text("5")
model = models.from_pretrained("model", mesh=json.loads(sys.argv[3]))
loading = status("VmHWM") - before
models.save_pretrained(model, "saved")
Path(f"{sys.argv[2]}.json").write_text(json.dumps([loading, status("VmHWM") - before]))
"""
SIZES = {"d_model": 1024, "n_heads": 8, "tie_embeddings": False}


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak memory from /proc.")
@pytest.mark.parametrize(
    ("config", "mesh"),
    [
        (models.LlamaConfig(32000, **SIZES, d_ff=4096, n_layers=26), {"fsdp": 2}),
        (models.MixtralConfig(32000, **SIZES, d_ff=2048, n_layers=8), {"tensor": 2}),
    ],
    ids=["llama", "mixtral"],
)
def test_each_of_two_processes_holds_little_more_than_half_of_2_gb(tmp_path, config, mesh):
    def numbered(x):
        return (np.arange(x.size, dtype=np.float32) + len(x.shape)).reshape(x.shape)

    shapes = jax.eval_shape(config.init, jax.random.key(0))
    models.save_pretrained(jax.tree.map(numbered, shapes), tmp_path / "model")
    size = (tmp_path / "model/model.safetensors").stat().st_size
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", PROGRAM, f"127.0.0.1:{probe.getsockname()[1]}"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    processes = [
        subprocess.Popen([*command, number, json.dumps(mesh)], cwd=tmp_path, env=env)
        for number in "01"
    ]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for number in "01":
        loading, saving = json.loads((tmp_path / f"{number}.json").read_text())
        print(f"{size / 1e9:.2f} GB: {loading / 1e9:.2f} to load, {saving / 1e9:.2f} to save")
        assert 1.9e9 < size < 2.1e9
        assert loading < 1.4e9
        assert saving < 0.9 * size
    files = [tmp_path / name / "model.safetensors" for name in ("model", "saved")]
    assert filecmp.cmp(*files, shallow=False)
    for file in files:
        file.unlink()
