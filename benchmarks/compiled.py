"""Compile steps for an H100, and check their memory, launches and traffic against limits.

It needs jax-cuda12-plugin and nvidia-cuda-nvcc-cu12, but no GPU. `.ci/release h100` runs it.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import re
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import full_size, h100
from benchmarks.contenders import in_burnjax, in_flax
from benchmarks.contenders.jitted import OPTIMIZER
from benchmarks.full_size import LLAMA_1B, Training
from benchmarks.launches import Launch, traffic
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, Workload, gpt2
from burnjax import models, ops, train
from burnjax.models import generation
from burnjax.models.sampling import Sampler

CONVNETS = ("mnist", "resnet", "mobilenet", "resnet50", "mobilenet-224")
BESIDE_FLAX = ("gpt2", *CONVNETS)
MAX_GIGABYTES = {"gpt2-small": 50, "bert-base": 70, "llama-lora": 21}
DECODING = {f"decode-{bits}": bits for bits in full_size.BITS}
LENGTHS = {"gpt": (2048, 4096, 16384), "packed": (8192, 32768), "windowed": (8192, 32768)}
LONG = {f"{kind}-{n}": (kind, n) for kind, lengths in LENGTHS.items() for n in lengths}

_LORA_LAYERS, _CACHE_LENGTH = 4, 1024
# So narrow that a mask of all queries and keys would outweigh the activations.
_NARROW = models.LlamaConfig(8192, d_model=512, d_ff=1408, n_heads=8, n_heads_kv=2, n_layers=2)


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


def learner_cost(workload: Training, is_packed: bool = False) -> h100.Cost:
    """The Learner's step, with its metrics and checks."""

    def packed(model: Any, batch: Any) -> train.Output:
        features = functools.partial(model.features, segment_ids=batch[2])
        return workload.loss(types.SimpleNamespace(features=features, head=model.head), batch[:2])

    step = train.Step(
        packed if is_packed else workload.loss, OPTIMIZER, precision=workload.precision
    )
    state = jax.eval_shape(lambda: step.init(workload.init(jax.random.key(0))))
    batch = workload.batch() + (np.zeros(workload.input_shape, np.int32),) * is_packed
    return h100.cost(step, state, batch, donate_argnums=0)


def decoder_shapes(bits: int, layers: int | None) -> Any:
    config = LLAMA_1B.replace(n_layers=layers or LLAMA_1B.n_layers)
    workload = dataclasses.replace(full_size.DECODING, config=config)
    return jax.eval_shape(lambda: full_size.quantized(workload.base(jax.random.key(0)), bits))


def decoding_cost(model: Any) -> h100.Cost:
    """The program with which `stream` samples one token. `generate` loops over it."""

    def arguments(model: Any) -> Any:
        cache, token = model.init_cache(1, _CACHE_LENGTH), jnp.zeros(1, jnp.int32)
        state = generation._Decoding(token, cache, jnp.zeros(1, bool), None)
        return model, state, Sampler.checked(jax.random.key(0), 1.0, None, 1.0), token, 0, 1

    draw = functools.partial(generation._draw, trips=1)
    return h100.cost(draw, *jax.eval_shape(arguments, model), donate_argnums=1)


@functools.cache
def weight_bytes(bits: int, layers: int | None) -> int:
    return full_size.weight_bytes(decoder_shapes(bits, layers))


def measure(name: str, contender: str, layers: int | None) -> h100.Cost:
    if name == "head":
        return head_cost()
    if name in DECODING:
        return decoding_cost(decoder_shapes(DECODING[name], layers))
    if name in MAX_GIGABYTES:
        workload = full_size.TRAINING[name]
        layers = layers or (_LORA_LAYERS if workload.has_lora else workload.config.n_layers)
        config = workload.config.replace(n_layers=layers)
        return learner_cost(dataclasses.replace(workload, config=config))
    if name in LONG:
        kind, length = LONG[name]
        if kind == "gpt":
            return step_cost(gpt2(1, length, n_layers=2), contender)
        config = _NARROW.replace(sliding_window=1024 if kind == "windowed" else None)
        return learner_cost(Training(name, config, (1, length)), is_packed=kind == "packed")
    return step_cost((WORKLOADS | GPU_WORKLOADS)[name], contender)


def limits(name: str, costs: dict[tuple[str, str], h100.Cost]) -> Iterator[tuple[str, bool]]:
    ours, flax = costs[name, "burnjax"], costs.get((name, "flax"))
    memory, launches, moved = ours.temporary_bytes, ours.launches.total(), traffic(ours.launches)
    if name == "head":
        yield "at most 150 launches and 1,200 MB", launches <= 150 and memory <= 1200e6
    if name == "gpt2":
        yield "at most 6,000 MB", memory <= 6000e6
    if flax:
        yield "no more memory than Flax", memory <= flax.temporary_bytes
    if flax and name in CONVNETS:
        yield "no more launches than Flax", launches <= flax.launches.total()
    if name in MAX_GIGABYTES:
        yield f"at most {MAX_GIGABYTES[name]} GB of traffic", moved <= MAX_GIGABYTES[name] * 1e9
    if name in DECODING:
        yield "under twice the weights' bytes", moved < 2 * weight_bytes(DECODING[name], None)
    if name in LONG:
        kind, length = LONG[name]
        shortest = LENGTHS[kind][0]
        if first := costs.get((f"{kind}-{shortest}", "burnjax")):
            yield "linear memory", memory <= first.temporary_bytes * length / shortest


def list_launches(launches: Counter[Launch], lines: int) -> None:
    groups: dict[tuple[str, str], Counter[Launch]] = defaultdict(Counter)
    for launch, times in launches.items():
        op_name = re.sub(r"^jit\(.*?\)/", "", launch.op_name)
        groups[launch.kind, op_name][launch] = groups[launch.kind, "(all)"][launch] = times
    print(f"{'GB':>8}{'launches':>10}{'most MB':>9}  {'kind':24}op")
    for (kind, op_name), group in sorted(groups.items(), key=lambda x: -traffic(x[1]))[:lines]:
        most = max(launch.bytes for launch in group) / 1e6
        print(f"{traffic(group) / 1e9:8.3f}{group.total():10,}{most:9.1f}  {kind:24}{op_name}")


def figures(cost: h100.Cost | None) -> list[str]:
    if cost is None:
        return [""] * 3
    memory, moved = cost.temporary_bytes / 1e6, traffic(cost.launches) / 1e9
    return [f"{memory:,.0f}", f"{cost.launches.total():,}", f"{moved:,.2f}"]


def main() -> None:
    names = ["gpt2", "head", *MAX_GIGABYTES, *DECODING, *LONG, *CONVNETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--launches", nargs="?", type=int, const=40, help="list so many groups of them, by traffic"
    )
    parser.add_argument("--keep", type=Path, help="write the HLO to this folder, and skip Flax")
    parser.add_argument("--layers", type=int, help="shorten the full-size models, without limits")
    args = parser.parse_args()

    os.environ.update(JAX_PLATFORMS="cpu", BURNJAX_NATIVE="0", TF_CPP_MIN_LOG_LEVEL="2")
    os.environ.update(BURNJAX_COMPUTE_CAPABILITY="9.0")
    jax.config.update("jax_platforms", "cpu")
    calls = [(name, "burnjax") for name in args.workloads]
    calls += [(name, "flax") for name in args.workloads if name in BESIDE_FLAX and not args.keep]
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        futures = {call: pool.submit(measure, *call, args.layers) for call in calls}
        costs = {call: future.result() for call, future in futures.items()}

    titles, broken = ("temporary MB", "launches", "traffic GB"), []
    print(f"{'':15}" + "".join(f"{title:>14}{'in Flax':>9}" for title in titles))
    for name in args.workloads:
        ours = costs[name, "burnjax"]
        cells = zip(figures(ours), figures(costs.get((name, "flax"))), strict=True)
        line = f"{name:15}" + "".join(f"{a:>14}{b:>9}" for a, b in cells)
        if name in DECODING:
            ratio = traffic(ours.launches) / weight_bytes(DECODING[name], args.layers)
            line += f"{ratio:.2f} times the weights' bytes"
        print(line.rstrip())
        if args.launches:
            list_launches(ours.launches, args.launches)
        if args.keep:
            args.keep.mkdir(parents=True, exist_ok=True)
            (args.keep / f"{name}.hlo").write_text(ours.text)
        if not args.layers:
            broken += [f"{name}: expected {x}." for x, holds in limits(name, costs) if not holds]
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
