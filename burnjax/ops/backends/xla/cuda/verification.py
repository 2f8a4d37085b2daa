"""Before a card first runs a kernel, checking it there against the plain definition.

Each variant that compiles to other code is checked apart, on a small call. The verdict is stored
for this card, driver, compiler and source.
"""

import atexit
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from burnjax._utils.files import cache_dir, write_atomically
from burnjax._utils.logging import logger
from burnjax.core import Backend
from burnjax.ops.backends.xla.cuda import card
from burnjax.ops.backends.xla.dispatch import Algorithm
from burnjax.ops.base.primitive import allow_promotion

# Of a result's largest value. That is eight roundings of bfloat16.
_TOLERANCE = 2**-5
_DIED = "a process ended while checking it"


@dataclasses.dataclass(frozen=True)
class Check:
    """A row's `passes_check`.

    Attributes:
        example: Takes a random key and the kernel's arguments, of which it reads only the shapes.
            It returns small arguments of the same variant.
        comparable: Takes the kernel's results to what all algorithms must agree on.
    """

    example: Callable[..., Any]
    comparable: Callable[[Any], Any] = lambda results: results

    def __call__(self, row: Algorithm, *args: Any) -> bool:
        if (results := folder()) is None:
            return True  # Nothing will run.
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        precision = jax.config.values["jax_default_matmul_precision"]
        # Another thread is outside the caller's trace, mesh and other contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            fault = pool.submit(self._verdict, results, row, shapes, precision).result()
        if fault:
            _say_once(f"Not using {row.name} for {row.kernel.name} on this card, since {fault}.")
        return not fault

    def _verdict(self, results: Path, row: Algorithm, shapes: Any, precision: str | None) -> str:
        @jax.jit
        def draw() -> Any:
            with allow_promotion():
                return self.example(jax.random.key(0), *shapes)

        name = f"{row.kernel.name} by {row.name}"
        path = results / f"{_digest(name, precision, jax.eval_shape(draw))}.json"

        def store(fault: str) -> str:
            write_atomically(path, json.dumps({"name": name, "fault": fault}))
            return fault

        results.mkdir(parents=True, exist_ok=True)  # The cache is safe to delete at any time.
        with filelock.FileLock(path.with_suffix(".lock")):
            if path.exists():
                return str(json.loads(path.read_bytes())["fault"])
            store(_DIED)  # A kernel that crashes or hangs must not do so at every start.
            try:
                return store(self._compared(row, draw(), precision))
            except Exception as error:
                reason = (
                    f"it failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"
                )
                if "out of memory" not in reason.lower():
                    return store(reason)
                path.unlink()  # That is no fault of the kernel.
                raise

    def _compared(self, row: Algorithm, args: Any, precision: str | None) -> str:
        def results(run: Callable[..., Any], precision: str | None) -> list[Any]:
            with allow_promotion(), jax.default_matmul_precision(precision):
                found = jax.jit(lambda *args: self.comparable(run(Backend(), *args)))(*args)
            return [np.asarray(x, np.float32) for x in jax.tree.leaves(found)]

        pairs = zip(results(row.run, precision), results(row.kernel.plain, "highest"), strict=True)
        for ours, expected in pairs:
            error, largest = np.abs(ours - expected).max(), np.abs(expected).max()
            # Terms of about 1 that cancel leave their rounding behind, so the scale has a floor.
            if not error <= _TOLERANCE * max(largest, _TOLERANCE):
                return f"it differs from jnp by {error:.2g} in values of up to {largest:.2g}"
        return ""


@functools.cache
def folder() -> Path | None:
    """Where this card's verdicts are."""
    if isinstance(found := card.find(), str) or found.device is None:
        return None
    names = (x.name or "" for x in importlib.metadata.distributions())
    packages = sorted(x for x in names if x.lower().startswith(("jax", "triton", "nvidia")))
    setup = _digest(
        found.device.device_kind,
        found.device.client.platform_version,
        [(name, importlib.metadata.version(name)) for name in packages],
        [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))],
    )
    with contextlib.suppress(OSError):
        (results := cache_dir() / "cuda" / setup).mkdir(parents=True, exist_ok=True)
        if os.access(results, os.W_OK):
            return results
    # The cache is read-only, as in many containers, so each process checks for itself.
    results = Path(tempfile.mkdtemp(prefix="burnjax-"))
    atexit.register(shutil.rmtree, results, ignore_errors=True)
    return results


def report() -> list[str]:
    """Return lines that say which kernels this machine uses."""
    if isinstance(module := card.jax_triton(), str):
        lines = [f"without Triton, since {module}"]
    else:
        version, number = importlib.metadata.version("triton"), card.compute_capability()
        lines = [f"Triton {version} for compute capability {number / 10}, checked on first use"]
    paths = () if (results := folder()) is None else results.glob("*.json")
    verdicts = (json.loads(path.read_bytes()) for path in paths)
    counts = collections.Counter((each["name"], each["fault"]) for each in verdicts)
    for (name, fault), count in sorted(counts.items()):
        lines.append(f"{name}: {count} " + (f"not used, since {fault}" if fault else "passed"))
    return lines


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s To check again, delete %s.", message, folder())
