"""Compile training steps for an H100, and check their memory and launches against limits.

It needs jax-cuda12-plugin and nvidia-cuda-nvcc-cu12, but no GPU. `.ci/release h100` runs it.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import h100
from benchmarks.contenders import in_burnjax, in_flax
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, Workload, gpt2
from burnjax import ops

LENGTHS = (2048, 4096, 16384)
CONVNETS = ("mnist", "resnet", "mobilenet", "resnet50", "mobilenet-224")
STEPS = WORKLOADS | GPU_WORKLOADS | {f"gpt-{n}": gpt2(1, n, n_layers=2) for n in LENGTHS}


def step_cost(workload: Workload, contender: str) -> h100.Cost:
    shapes = jax.eval_shape(workload.init, jax.random.key(0))
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    module = {"burnjax": in_burnjax, "flax": in_flax}[contender]
    step, state, batch = module.program(model, workload.batch(), workload.precision)
    return h100.cost(step, state, *batch, donate_argnums=0)


def head_cost() -> h100.Cost:
    def loss(hidden: jax.Array, table: jax.Array, targets: jax.Array) -> jax.Array:
        return ops.linear_cross_entropy(hidden, table.T, targets, dtype="float32")

    hidden, table = (jax.ShapeDtypeStruct((rows, 768), "bfloat16") for rows in (8192, 50257))
    return h100.cost(jax.value_and_grad(loss, (0, 1)), hidden, table, np.zeros(8192, np.int32))


def measure(name: str, contender: str) -> tuple[float, int]:
    """Return the temporary MB and the launches."""
    cost = head_cost() if name == "head" else step_cost(STEPS[name], contender)
    return cost.temporary_bytes / 1e6, cost.launches.total()


def limits(name: str, results: dict) -> Iterator[tuple[str, bool]]:
    megabytes, launches = results[name, "burnjax"]
    if name == "head":
        yield "at most 150 launches and 1,200 MB", launches <= 150 and megabytes <= 1200
    if name == "gpt2":
        yield "at most 6,000 MB", megabytes <= 6000
    if name == "gpt2" or name in CONVNETS:
        yield "no more memory than Flax", megabytes <= results[name, "flax"][0]
    if name in CONVNETS:
        yield "no more launches than Flax", launches <= results[name, "flax"][1]
    if name.startswith("gpt-") and (first := results.get((f"gpt-{LENGTHS[0]}", "burnjax"))):
        yield "linear memory", megabytes <= first[0] * STEPS[name].input_shape[1] / LENGTHS[0]


def main() -> None:
    names = ["gpt2", "head", *(f"gpt-{length}" for length in LENGTHS), *CONVNETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    chosen = parser.parse_args().workloads

    os.environ.update(JAX_PLATFORMS="cpu", BURNJAX_NATIVE="0", TF_CPP_MIN_LOG_LEVEL="2")
    calls = [(name, "burnjax") for name in chosen]
    calls += [(name, "flax") for name in chosen if name == "gpt2" or name in CONVNETS]
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(calls, pool.map(measure, *zip(*calls, strict=True)), strict=True))

    print(f"{'':15}{'temporary MB':>14}{'in Flax':>9}{'launches':>14}{'in Flax':>9}")
    broken = []
    for name in chosen:
        ours, theirs = results[name, "burnjax"], results.get((name, "flax"), (np.nan, np.nan))
        cells = (f"{a:14,.0f}{b:9,.0f}" for a, b in zip(ours, theirs, strict=True))
        print(f"{name:15}{''.join(cells)}".replace("nan", "   "))
        broken += [
            f"{name}: expected {what}." for what, holds in limits(name, results) if not holds
        ]
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
