"""Which GPUs each process asks JAX for."""

import os
import socket
import subprocess
import sys

import jax
import pytest

from burnjax.core import InputError
from burnjax.run import cluster


@pytest.fixture
def join(monkeypatch, tmp_path):
    """Each call stands for one more process on this host. Nothing connects."""
    asked = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **_: asked.append(args[3]))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(cluster, "_held_locks", [])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"):
        monkeypatch.delenv(name, raising=False)

    def join(devices=None, port=1, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        cluster.Cluster(f"127.0.0.1:{port}", 8, 5, "SLURM_LOCALID" in variables).join(devices)
        return asked.pop()

    return join


def test_the_processes_of_a_run_share_out_a_hosts_gpus(join):
    assert [join(), join(), join(2, port=2), join(2, port=2)] == [[0], [1], [0, 1], [2, 3]]
    assert join("all") == []


def test_a_process_that_was_given_its_gpus_keeps_them(join):
    assert [join(CUDA_VISIBLE_DEVICES=own) for own in ("0", "1", "1")] == [[0]] * 3
    assert join(JAX_LOCAL_DEVICE_IDS="3") is None  # JAX reads that itself.


def test_too_many_processes_for_the_gpus_are_refused(join):
    assert join(2, CUDA_VISIBLE_DEVICES="4,5,6") == [0, 1]
    with pytest.raises(InputError, match="2 processes on this host want 2 GPUs each"):
        join(2)


@pytest.mark.parametrize(
    ("devices", "visible", "task", "expected"),
    [
        (None, "0,1,2,3", "2", [2]),  # As JAX has it.
        (2, "0,1,2,3", "1", [2, 3]),
        ("all", "0,1,2,3", "0", [0, 1, 2, 3]),  # JAX alone would give one.
        (None, "0", "2", [0]),  # With --gpus-per-task, JAX alone would ask for one that is hidden.
    ],
)
def test_under_slurm(join, devices, visible, task, expected):
    variables = {"SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": task}
    assert join(devices, CUDA_VISIBLE_DEVICES=visible, **variables) == expected


ALL_UNDER_SLURM = """
import jax, sys
from burnjax.run.cluster import Cluster
Cluster(f"127.0.0.1:{sys.argv[1]}", slurm=True).join("all")
print(jax.config.values["jax_cuda_visible_devices"])
"""


@pytest.mark.slow
def test_under_slurm_jax_is_left_all_gpus_where_no_variable_lists_them(join):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    task = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": "1", "PROCID": "0"}
    variables = os.environ | {f"SLURM_{x}": y for x, y in (task | {"LOCALID": "0"}).items()}
    command = [sys.executable, "-c", ALL_UNDER_SLURM, str(port)]
    assert subprocess.check_output(command, env=variables, text=True, timeout=60) == "all\n"
