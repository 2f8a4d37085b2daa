"""Running contenders in processes of their own, in turn."""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib
import math
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from unittest import mock

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

import burnjax as bj
from burnjax.ops._internal import native_library
from burnjax.run.provenance import environment

CONTENDERS = {
    "burnjax": ("in_burnjax", {}),
    "burnjax-float32": ("in_burnjax", {}),
    "flax": ("in_flax", {}),
    "equinox": ("in_equinox", {}),
    "torch-eager": ("in_torch", {}),
    "torch-channels-last": ("in_torch", {"channels_last": True}),
    "torch-compile": ("in_torch", {"channels_last": True, "compiled": True}),
    "burn-flex": ("in_burn", {"backend": "flex"}),
    "burn-ndarray": ("in_burn", {"backend": "ndarray"}),
}

# With these, glibc keeps all freed memory, in huge pages, so that a peer takes no page faults.
_TUNABLES = ["arena_max=1", "mmap_max=0", f"trim_threshold={2**62}", "hugetlb=1"]
RETAINING = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{x}" for x in _TUNABLES)}

_IN_JAX = ("burnjax", "flax", "equinox")

_PAUSE_SECONDS = 0.2  # Lets one contender's threads go idle before the next starts.
_ROUND_SECONDS = 0.5
_WARM_UP_STEPS, _WARM_UP_SECONDS = 20, 6  # The heap takes about so many steps to settle.

# Relative, for the first loss. TF32 rounds a product's factors to 11 bits, and bfloat16 to 8.
_TOLERANCES = {"float32": 1e-4, "tf32": 2e-3, "bfloat16": 1e-2}

# In a contender's process.
_runner: Any = None
_steps_per_round = 1


def _set_up(contender: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share a GPU.
    if contender.startswith("torch"):
        jax.config.update("jax_platforms", "cpu")  # It only holds the weights to copy.
    elif contender in _IN_JAX[1:]:
        native_library()  # Its pool keeps XLA's buffers for these too.


def process_for(contender: str) -> concurrent.futures.Executor:
    """A contender in JAX starts as a user's program would. The others get `RETAINING`."""
    spawn = multiprocessing.get_context("spawn")
    process = concurrent.futures.ProcessPoolExecutor(1, spawn, _set_up, [contender])
    with mock.patch.dict(os.environ, {} if contender.startswith(_IN_JAX) else RETAINING):
        process.submit(os.getpid)  # This starts it.
    return process


def start_in(module: str, function: str, *args: Any, **options: Any) -> Any:
    """Import a contender only in its own process."""
    start = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    return start(*args, **options)


def _start(start: Callable[[], Any]) -> dict[str, Any]:
    global _runner
    _runner = start()
    return {name: getattr(_runner, name) for name in ("compile_seconds", "temporary_bytes")}


def _warm_up(round_seconds: float) -> dict[str, Any]:
    global _steps_per_round
    losses, start = [float(_runner.step())], time.perf_counter()
    losses.append(float(_runner.step()))
    times = [time.perf_counter() - start]
    with contextlib.suppress(OSError, AttributeError):  # The peak should not be the compiler's.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    while round_seconds and len(times) < _WARM_UP_STEPS and sum(times) < _WARM_UP_SECONDS:
        times.append(_seconds_per_step(pause=0))
    _steps_per_round = math.ceil(round_seconds / times[-1])
    return {"losses": losses}


def _seconds_per_step(pause: float = _PAUSE_SECONDS) -> float:
    time.sleep(pause)
    start = time.perf_counter()
    for _ in range(_steps_per_round):
        _runner.step()
    _runner.wait()
    return (time.perf_counter() - start) / _steps_per_round


def _peak_bytes() -> int | None:
    status = Path(f"/proc/{getattr(_runner, 'pid', 'self')}/status")
    return (
        1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
        if status.exists()
        else None
    )


def _peaks() -> dict[str, int | None]:
    return {"peak_bytes": _peak_bytes(), "peak_device_bytes": _runner.peak_device_bytes()}


def report(results: dict[str, dict], peer: str, unit: str, per_step: float) -> None:
    print(f"{'':24}{'ms':>9}{unit:>12}{'peak MB':>10}  speed against {peer} (quartiles)")
    for name, result in results.items():
        ratios = np.divide(results[peer]["seconds"], result["seconds"])
        lead = "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios, [0.25, 0.5, 0.75]))
        seconds, peak = np.median(result["seconds"]), (result["peak_bytes"] or 0) / 1e6
        print(f"{name:24}{seconds * 1e3:9.1f}{per_step / seconds:12.1f}{peak:10.0f}  {lead}")


def race(
    contenders: list[str], model: bj.Module, batch: Any, rounds: int, precision: str, gpu: bool
) -> dict[str, dict]:
    model = jax.tree.map(np.asarray, model)  # So that a device holds only each contender's copy.
    starts = {}
    for name in contenders:
        module, options = CONTENDERS[name]
        options = options | ({"gpu": gpu} if module == "in_torch" else {})
        own = "float32" if name.endswith("float32") else precision
        starts[name] = functools.partial(start_in, module, "start", model, batch, own, **options)
    return take_turns(starts, rounds)


class Contender:
    """A process, which starts to compile at once. After an `error`, it does nothing more."""

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self.result: dict[str, Any] = {"seconds": []}
        self.error: Exception | None = None
        self._process = process_for(name)
        self._pid = self._process.submit(os.getpid)
        self._started = self._process.submit(_start, start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.shutdown()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it has compiled, or else end it."""
        if concurrent.futures.wait([self._started], timeout).not_done:
            os.kill(self._pid.result(), signal.SIGKILL)
            self.error = TimeoutError("It did not compile in time.")
        self.result |= self._outcome(self._started.result, {})

    def call(self, function: Callable[..., Any], *args: Any, default: Any) -> Any:
        return self._outcome(lambda: self._process.submit(function, *args).result(), default)

    def _outcome(self, compute: Callable[[], Any], default: Any) -> Any:
        try:
            if self.error is None:
                return compute()
        except Exception as error:
            self.error = error
        self.close()  # Its memory is for the others.
        return default


def time_in_turn(
    contenders: list[Contender], rounds: int, round_seconds: float = _ROUND_SECONDS
) -> None:
    """Add to each one's result its first losses, each round's seconds a step, and its peaks."""
    for each in contenders:
        each.result |= each.call(_warm_up, round_seconds * bool(rounds), default={})
    for _ in range(rounds):
        for each in contenders:
            each.result["seconds"].append(each.call(_seconds_per_step, default=None))
    for each in contenders:
        each.result |= each.call(_peaks, default={})


def take_turns(
    starts: dict[str, Callable[[], Any]], rounds: int, round_seconds: float = _ROUND_SECONDS
) -> dict[str, dict]:
    """Return each contender's result. They compile one at a time, since that is timed too."""
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, start in starts.items():
            contenders[name] = stack.enter_context(Contender(name, start))
            contenders[name].wait()
            if error := contenders[name].error:
                raise error
        time_in_turn(list(contenders.values()), rounds, round_seconds)
    if errors := [each.error for each in contenders.values() if each.error]:
        raise errors[0]
    return {name: each.result for name, each in contenders.items()}


def check_same_losses(results: dict[str, dict], precision: str, gpu: bool = False) -> None:
    """The second loss also depends on the gradients. Adam magnifies their rounding."""
    expected = results["burnjax"]["losses"]
    tolerances = _TOLERANCES["tf32" if gpu and precision == "float32" else precision], 3e-2
    for name, result in results.items():
        for loss, wanted, tolerance in zip(result["losses"], expected, tolerances, strict=True):
            np.testing.assert_allclose(loss, wanted, tolerance, err_msg=f"{name} is another model.")


def _describe_machine() -> dict[str, Any]:
    is_gpu = jax.default_backend() == "gpu"
    x = jax.numpy.ones((8192, 8192), "bfloat16") if is_gpu else jax.numpy.ones((2048, 2048))
    product, best = jax.jit(lambda x: x @ x), math.inf
    for _ in range(12):
        start = time.perf_counter()
        product(x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return environment() | {"is_gpu": is_gpu, "rate": 2 * len(x) ** 3 / best}


def describe_machine() -> dict[str, Any]:
    """Return the versions, the device, and the best operations a second of XLA's matrix product.

    This also builds the native kernels, which no timed compilation should include.
    """
    with process_for("burnjax") as process:
        return process.submit(_describe_machine).result()


def nominal_operations(model: bj.Module, inputs: Any) -> int:
    """Three times the products and convolutions of the plain forward pass."""

    def count(jaxpr: Any) -> int:
        total = 0
        for step in jaxpr.eqns:
            if step.primitive.name == "dot_general":
                dims = step.params["dimension_numbers"][0][0]
                terms = math.prod(step.invars[0].aval.shape[dim] for dim in dims)
            elif step.primitive.name == "conv_general_dilated":
                terms = math.prod(step.invars[1].aval.shape[1:])
            else:
                total += step.params.get("length", 1) * sum(
                    map(count, jaxprs_in_params(step.params))
                )
                continue
            total += 2 * terms * step.outvars[0].aval.size
        return total

    with bj.backend("reference"):
        return 3 * count(jax.make_jaxpr(lambda model: model(inputs))(model.valid()))
