"""The full-size workloads in burnjax, and the files from which all their contenders start."""

import pickle
import time
from pathlib import Path

import jax
import numpy as np

import burnjax as bj
from benchmarks import full_size
from benchmarks.contenders.in_burnjax import learner_step
from benchmarks.contenders.jitted import Jitted, peak_device_bytes
from benchmarks.contenders.repeated import Repeated
from benchmarks.full_size import Decoding, Training
from burnjax import models
from burnjax.train.step.compiled import _deterministic_options


def write_weights(workload: Training | Decoding, folder: Path) -> dict[int, int]:
    """Draw the weights for all, so that no contender's peak memory includes that.

    Returns:
        For decoding, the weights' bytes, by their bits.
    """
    base, sizes = workload.base(jax.random.key(0)), {}
    models.save_pretrained(base, folder)
    if isinstance(workload, Decoding):
        for bits in full_size.BITS:
            model = full_size.quantized(base, bits)
            _write(model, folder / f"{bits}.pickle")
            sizes[bits] = full_size.weight_bytes(model)
        return sizes
    model = workload.adapted(base, jax.random.key(1))
    _write(model, folder / "model.pickle")
    if workload.has_lora:
        np.savez(folder / "adapters", **{id: np.float32(x) for id, x in model.params().items()})
    return sizes


def _write(model: bj.Module, path: Path) -> None:
    path.write_bytes(pickle.dumps(jax.tree.map(np.asarray, model)))


def train(workload: Training, folder: Path, deterministic: bool = False) -> Jitted:
    model = pickle.loads((folder / "model.pickle").read_bytes())
    options = _deterministic_options(folder) if deterministic else None
    return learner_step(model, workload.loss, workload.batch(), workload.precision, options)


def decode(workload: Decoding, folder: Path, bits: int) -> Repeated:
    model = jax.device_put(pickle.loads((folder / f"{bits}.pickle").read_bytes()))
    prompt, options = workload.prompt(), {"temperature": workload.temperature}
    key, start = jax.random.key(0), time.perf_counter()

    def step() -> int:
        return int(np.asarray(model.generate(prompt, workload.steps, key=key, **options)).sum())

    step()
    return Repeated(step, time.perf_counter() - start, peak_device_bytes=peak_device_bytes)
