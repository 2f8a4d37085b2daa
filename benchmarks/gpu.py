"""Time full-size models on a GPU, beside transformers and PEFT. `make gpu-check` runs it.

Compiling takes most of the time, so the contenders of as many workloads as fit the card compile at
once. When all are ready, each workload's contenders take turns.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import math
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import full_size, measuring
from benchmarks.contenders.full_size_in_burnjax import write_weights
from benchmarks.full_size import Decoding, Training

WORKLOADS = full_size.TRAINING | {"decoding": full_size.DECODING}
ALSO_DETERMINISTIC = ("gpt2-small", "resnet50")
# Estimates of what a workload's contenders hold together while they compile.
GIGABYTES = {
    "gpt2-small": 22,
    "bert-base": 14,
    "vit-base": 14,
    "resnet50": 16,
    "llama-lora": 35,
    "decoding": 25,
}

_USABLE_SHARE = 0.8
_MEMORY_CLOCK_RATE, _GLOBAL_MEMORY_BUS_WIDTH = 36, 37  # CUDA's numbers for these attributes.
# Relative, for the first loss. Each framework draws its own dropout masks, which this allows for.
_TOLERANCE = 0.05


class Card(NamedTuple):
    memory_bytes: float
    bytes_per_second: float  # The nominal bandwidth, which no kernel quite reaches.


def describe_card() -> Card:
    driver = ctypes.CDLL("libcuda.so.1")
    device, kilohertz, bits = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory = ctypes.c_size_t()
    statuses = [
        driver.cuInit(0),
        driver.cuDeviceGet(ctypes.byref(device), 0),
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device),
        driver.cuDeviceGetAttribute(ctypes.byref(kilohertz), _MEMORY_CLOCK_RATE, device),
        driver.cuDeviceGetAttribute(ctypes.byref(bits), _GLOBAL_MEMORY_BUS_WIDTH, device),
    ]
    if any(statuses):
        raise OSError(f"CUDA's driver returned the statuses {statuses}, but expected zeros.")
    return Card(memory.value, 2 * 1000 * kilohertz.value * bits.value / 8)  # Double data rate.


def groups(names: list[str], memory_bytes: float) -> Iterator[list[str]]:
    """Yield runs of workloads that fit the card together."""
    group: list[str] = []
    for name in names:
        if group and 1e9 * sum(GIGABYTES[x] for x in [*group, name]) > _USABLE_SHARE * memory_bytes:
            yield group
            group = []
        group.append(name)
    yield group


def starts(
    name: str, workload: Training | Decoding, folder: Path, gpu: bool
) -> dict[str, Callable[[], Any]]:
    task = "decode" if isinstance(workload, Decoding) else "train"
    start = functools.partial(functools.partial, measuring.start_in)
    ours = functools.partial(start, "full_size_in_burnjax", task, workload, folder)
    theirs = functools.partial(start, "full_size_in_torch", task, workload, folder, gpu)
    if isinstance(workload, Decoding):
        return {_decoder(bits): ours(bits) for bits in full_size.BITS} | {"torch-compile": theirs()}
    chosen = {"burnjax": ours()}
    if name in ALSO_DETERMINISTIC:
        chosen["burnjax-deterministic"] = ours(deterministic=True)
    chosen["torch-compile"] = theirs()
    if workload.has_lora:  # Of these models, Liger has only Llama.
        chosen["torch-liger"] = theirs(liger=True)
    return chosen


def _decoder(bits: int) -> str:
    return "burnjax" if bits == 16 else f"burnjax-{bits}-bit"


def measure(
    workloads: dict[str, Training | Decoding], rounds: int, timeout: float, gpu: bool
) -> Iterator[tuple[str, dict[str, dict]]]:
    """Yield each workload's results, by contender. That of one that failed is its `error` alone."""
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as writers:
            written = {
                name: writers.enter_context(measuring.process_for("burnjax")).submit(
                    write_weights, workload, Path(root, name)
                )
                for name, workload in workloads.items()
            }
        deadline, races = time.monotonic() + timeout, {}
        for name, workload in workloads.items():
            if error := written[name].exception():
                yield name, {"burnjax": _failure(error)}
                continue
            races[name] = {
                contender: stack.enter_context(measuring.Contender(contender, start))
                for contender, start in starts(name, workload, Path(root, name), gpu).items()
            }
        for race in races.values():
            for each in race.values():
                each.wait(max(deadline - time.monotonic(), 0))
        for name, race in races.items():
            measuring.time_in_turn(list(race.values()), rounds)
            for each in race.values():
                each.close()
            sizes = written[name].result()
            for bits, size in sizes.items():
                race[_decoder(bits)].result["weight_bytes"] = size
            if sizes:
                race["torch-compile"].result["weight_bytes"] = sizes[16]
            yield name, {at: _failure(x.error) if x.error else x.result for at, x in race.items()}


def _failure(error: BaseException) -> dict[str, str]:
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return {"error": summary, "traceback": "".join(traceback.format_exception(error))}


def faults(workload: Training | Decoding, results: dict[str, dict]) -> Iterator[str]:
    """Yield what is wrong on our side, or makes a comparison void. A peer may fail."""
    for name, result in results.items():
        if "error" in result:
            if name.startswith("burnjax"):
                yield f"{workload.title}: {name} failed.\n{result['traceback']}"
        elif isinstance(workload, Training) and "losses" in results["burnjax"]:
            first, expected = result["losses"][0], results["burnjax"]["losses"][0]
            if not math.isclose(first, expected, rel_tol=_TOLERANCE):
                yield f"{workload.title}: {name}'s first loss is {first}, but expected {expected}."


def report(workload: Training | Decoding, results: dict[str, dict], card: Card) -> None:
    def cells(result: dict) -> dict[str, str]:
        seconds, peak = statistics.median(result["seconds"]), result["peak_device_bytes"]
        if isinstance(workload, Decoding):
            rate = workload.steps / seconds
            share = rate * result["weight_bytes"] / card.bytes_per_second
            own = {"tokens/s": f"{rate:.1f}", "of bandwidth": f"{share:.0%}"}
        else:
            own = {"ms a step": f"{1e3 * seconds:.1f}", "first loss": f"{result['losses'][0]:.4f}"}
        return own | {
            "device MB": f"{peak / 1e6:,.0f}" if peak else "",
            "compile s": f"{result['compile_seconds'] or 0:.0f}",
        }

    rows = {name: cells(result) for name, result in results.items() if "error" not in result}
    titles = "".join(f"{title:>14}" for title in next(iter(rows.values()), {}))
    print(f"\n{workload.title:28}{titles}  burnjax's lead (quartiles)")
    for name, result in results.items():
        line = "".join(f"{cell:>14}" for cell in rows.get(name, {}).values())
        if name not in rows:
            line = f"failed: {result['error']}"
        elif name != "burnjax" and "burnjax" in rows:
            ratios = np.divide(result["seconds"], results["burnjax"]["seconds"])
            line += "  {1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios, [0.25, 0.5, 0.75]))
        print(f"{name:28}{line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=240, help="seconds for a group to compile")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")  # The GPU is for the contenders' processes.
    machine = measuring.describe_machine()
    if not machine["is_gpu"]:
        sys.exit(f"JAX found {machine['device']}, but expected a GPU. Install a CUDA extra.")
    card, wrong = describe_card(), []
    everything = {"machine": machine | card._asdict()}
    print(f"jax {jax.__version__} on {machine['device']}: {card.bytes_per_second / 1e9:,.0f} GB/s")
    for group in groups(args.workloads, card.memory_bytes):
        workloads = {name: WORKLOADS[name] for name in group}
        for name, results in measure(workloads, args.rounds, args.timeout, gpu=True):
            everything[name] = results
            if args.json:
                args.json.write_text(json.dumps(everything, indent=1))
            report(workloads[name], results, card)
            wrong += faults(workloads[name], results)
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
