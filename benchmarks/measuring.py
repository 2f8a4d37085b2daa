"""Running contenders in processes of their own, in turn."""

import concurrent.futures
import contextlib
import ctypes
import importlib
import math
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

import burnjax as bj
from burnjax.core.allocator import keep_freed_memory

CONTENDERS = {
    "burnjax": ("in_burnjax", {}),
    "flax": ("in_flax", {}),
    "equinox": ("in_equinox", {}),
    "torch-eager": ("in_torch", {}),
    "torch-channels-last": ("in_torch", {"channels_last": True}),
    "torch-compile": ("in_torch", {"channels_last": True, "compiled": True}),
}

_PAUSE_SECONDS = 0.2  # Lets one contender's threads go idle before the next starts.
_ROUND_SECONDS = 0.5

_runner: Any = None  # In a contender's process.


def _set_allocator(contender: str) -> None:
    """All get the same parameters. The trimming is for XLA's one buffer, and would slow PyTorch."""
    (keep_freed_memory if contender.startswith("torch") else bj.retain_memory)()


def _start(contender: str, model: bj.Module, batch: Any) -> dict[str, Any]:
    global _runner
    module, options = CONTENDERS[contender]
    _runner = importlib.import_module(f"benchmarks.contenders.{module}").start(
        model, batch, **options
    )
    losses = [float(_runner.step()) for _ in range(2)]
    with contextlib.suppress(OSError, AttributeError):  # The peak should not be the compiler's.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    _runner.step()
    _runner.wait()
    figures = {name: getattr(_runner, name) for name in ("compile_seconds", "temporary_bytes")}
    return {"losses": losses, **figures}


def _seconds_per_step() -> float:
    time.sleep(_PAUSE_SECONDS)
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < _ROUND_SECONDS:
        _runner.step()
        _runner.wait()
        steps += 1
    return (time.perf_counter() - start) / steps


def _peak_bytes() -> int | None:
    status = Path("/proc/self/status")
    return (
        1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
        if status.exists()
        else None
    )


def race(contenders: list[str], model: bj.Module, batch: Any, rounds: int) -> dict[str, dict]:
    """Return each contender's first losses, its costs, and its seconds a step in each round."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                concurrent.futures.ProcessPoolExecutor(1, spawn, _set_allocator, [name])
            )
            for name in contenders
        }
        results = {
            name: worker.submit(_start, name, model, batch).result() | {"seconds": []}
            for name, worker in workers.items()
        }
        for _ in range(rounds):
            for name, worker in workers.items():
                results[name]["seconds"].append(worker.submit(_seconds_per_step).result())
        for name, worker in workers.items():
            results[name]["peak_bytes"] = worker.submit(_peak_bytes).result()
    return results


def check_same_losses(results: dict[str, dict]) -> None:
    """The second loss also depends on the gradients. Adam magnifies their rounding."""
    expected = results["burnjax"]["losses"]
    for name, result in results.items():
        for loss, wanted, tolerance in zip(result["losses"], expected, (1e-4, 3e-2), strict=True):
            np.testing.assert_allclose(loss, wanted, tolerance, err_msg=f"{name} is another model.")


def product_rate() -> float:
    """The operations a second of XLA's float32 matrix product, at its best."""
    x, product, best = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x), math.inf
    for _ in range(12):
        start = time.perf_counter()
        product(x).block_until_ready()
        best = min(best, time.perf_counter() - start)
    return 2 * len(x) ** 3 / best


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
