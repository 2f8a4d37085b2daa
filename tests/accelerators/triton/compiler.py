"""Compiles a function's Triton kernels for a card, through jax-triton and ptxas, without one."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from triton.backends.nvidia.compiler import get_ptxas

import burnjax as bj
from burnjax import extend
from burnjax.ops.backends.xla.cuda import card

# The most that a program may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


class Resources(NamedTuple):
    kernel: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


def resources(compute_capability, function, *inputs):
    """The runtime of JAX's CUDA plugin is replaced by one that only takes the PTX."""
    runtime, found = mock.Mock(), card.Card(compute_capability, None)
    runtime.TritonKernelCall.return_value.to_proto.return_value = b""
    with mock.patch.object(card, "find", return_value=found):
        module = card.jax_triton.__wrapped__()
        with (
            mock.patch.object(card, "jax_triton", return_value=module),
            mock.patch.object(module.triton_lib, "triton_kernel_call_lib", runtime),
            mock.patch.object(module.triton_lib.TritonFunction, "_kernel_cache", {}),
            bj.backend(bj.Autodiff(extend.XlaBackend())),  # A new one, so that no trace is reused.
        ):
            jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",))

    calls = (call.args for call in runtime.TritonKernel.call_args_list)
    return [
        Resources(name, shared, *_assembled(ptx, compute_capability))
        for name, _, _, shared, ptx, *_ in calls
    ]


def _assembled(ptx, compute_capability):
    target = re.search(r"\.target (\w+)", ptx)[1]
    assert target.removesuffix("a") == f"sm_{compute_capability}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(compute_capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        report = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr
    return (
        int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes spill stores")
    )
