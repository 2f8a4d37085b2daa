"""What the command sets up for its process, and what `burnjax info` says of that."""

import json
import os
import platform
import subprocess
import sys

import pytest

from burnjax.ops._internal import native_library

CONFIG = 'data.kind = "digits"\nmodel.kind = "mlp"\ntrain.epochs = 1'


def python(*arguments, **variables):
    options = {"env": os.environ | variables, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *map(str, arguments)], check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_info_names_the_devices_and_the_kernels(run):
    printed, library = run("info").out, native_library()
    assert "cpu:3" in printed
    assert (library if isinstance(library, str) else str(library.path)) in printed


@pytest.mark.slow
def test_a_run_records_its_kernels_and_a_resume_with_others_says_so(run, tmp_path, native):
    (tmp_path / "run.toml").write_text(CONFIG)
    run("train run.toml --out run")
    file = tmp_path / "run" / "provenance.json"
    assert json.loads(file.read_text())["environments"][0]["cpu_kernels"] == native.instruction_set
    assert "kernels" not in run("train run.toml --out run --resume --set train.epochs=2").err
    file.write_text(file.read_text().replace(native.instruction_set, "jnp"))
    assert "BURNJAX_NATIVE=0" in run("train run.toml --out run --resume --set train.epochs=3").err


@pytest.mark.slow
@pytest.mark.release
def test_a_second_run_compiles_nothing_and_a_damaged_cache_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    (tmp_path / "run.toml").write_text(CONFIG)
    variables = {"BURNJAX_CACHE": str(tmp_path), "BURNJAX_NATIVE": "0"}

    def train(out, **more):
        arguments = "train", tmp_path / "run.toml", "--out", tmp_path / out
        said = python("-m", "burnjax", *arguments, **variables, **more).stderr
        return (tmp_path / out / "model.safetensors").read_bytes(), said

    first, said = train("first", JAX_EXPLAIN_CACHE_MISSES="1")
    assert "PERSISTENT COMPILATION CACHE MISS" in said
    second, said = train("second", JAX_EXPLAIN_CACHE_MISSES="1")
    assert "PERSISTENT COMPILATION CACHE MISS" not in said
    for entry in (tmp_path / "compilation").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:40])
    third, said = train("third")
    assert "Warning" not in said
    assert first == second == third


_STEPS = """
import resource, jax, jax.numpy as jnp, numpy as np, psutil
from burnjax import ops
def step(x):  # With a temporary buffer of 100 MB.
    return ops.matmul(jnp.abs(ops.matmul(x, x.T)), x).sum()
step, x, faults, sizes = jax.jit(step), jnp.ones((5000, 2)), [], []
for _ in range(30):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    sizes.append(psutil.Process().memory_info().rss)
print(int(np.median(faults)), max(sizes) - sizes[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Needs glibc.")
def test_a_steps_buffer_is_not_paged_in_again_and_memory_does_not_grow(native):
    faults, growth = map(int, python("-c", _STEPS, XLA_FLAGS="").stdout.split())
    unpooled = python("-c", _STEPS.replace("30", "3"), XLA_FLAGS="", BURNJAX_NATIVE="0")
    assert faults < 20 < int(unpooled.stdout.split()[0])
    assert growth < 120e6  # The next step may begin before the last buffer is back.


_FAILS_LATE = """
import jax, jax.numpy as jnp
from burnjax.core.devices import to_numpy
slow = jax.jit(lambda x: jnp.linalg.matrix_power(x, 8)[0, 0])
huge = jax.jit(lambda x: x + jnp.arange(2**45, dtype=jnp.float32))
slow(x := jnp.eye(2000)).block_until_ready()
compiled = huge.lower(x[0, 0]).compile()
try:
    to_numpy(compiled(slow(x)))
except jax.errors.JaxRuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_reading_an_array_that_runs_out_of_memory_raises():
    assert "memory" in python("-c", _FAILS_LATE).stdout.lower()
