"""Time whole training steps in burnjax, Flax NNX, Equinox, PyTorch and Burn."""

import argparse
import functools
import importlib.util
import json
import shutil
import statistics
from pathlib import Path

import jax
import numpy as np

from benchmarks import measuring
from benchmarks.contenders import in_burn
from benchmarks.measuring import CONTENDERS
from benchmarks.workloads import GPU_WORKLOADS, ODD_WORKLOADS, WORKLOADS, Workload, in_bfloat16

ALL_WORKLOADS = WORKLOADS | ODD_WORKLOADS | GPU_WORKLOADS


def has_equinox_copy(model: object, precision: str) -> bool:
    from benchmarks.contenders import in_equinox

    return precision == "float32" and type(model).__name__ in in_equinox.COPIES


def is_installed(framework: str) -> bool:
    return bool(
        shutil.which("cargo") if framework == "burn" else importlib.util.find_spec(framework)
    )


def measure(workload: Workload, peers: list[str], rounds: int, gpu: bool) -> dict:
    batch, key = workload.batch(), jax.random.key(0)
    if workload.precision == "float32":
        peers = [peer for peer in peers if peer != "burnjax-float32"]
    if batch[0].ndim != 4:
        peers = [peer for peer in peers if peer != "torch-channels-last"]
    model = workload.init(key)
    if "equinox" in peers and not has_equinox_copy(model, workload.precision):
        peers = [peer for peer in peers if peer != "equinox"]
    if gpu or not in_burn.has_copy(model, workload.precision):
        peers = [peer for peer in peers if not peer.startswith("burn-")]
    setting = {"precision": workload.precision, "gpu": gpu}
    race = functools.partial(measuring.race, ["burnjax", *peers], batch=batch, **setting)
    if workload.init_without_dropout:
        measuring.check_same_losses(race(workload.init_without_dropout(key), rounds=0), **setting)
    results = race(model, rounds=rounds)
    if not workload.init_without_dropout:
        measuring.check_same_losses(results, **setting)
    for result in results.values():
        ratios = np.divide(result["seconds"], results["burnjax"]["seconds"])
        result["ratio_quartiles"] = np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()
    return {"operations": measuring.nominal_operations(model, batch[0]), "contenders": results}


def report(title: str, measured: dict, rate: float) -> None:
    def cell(value: float | None, unit: float, digits: int = 0) -> str:
        return f"{'' if value is None else f'{value / unit:.{digits}f}':>10}"

    columns = ["ms a step", "temp MB", "host MB", "device MB", "compile s", "% of rate"]
    print(f"\n{title:20}{''.join(f'{each:>10}' for each in columns)}  burnjax's lead (quartiles)")
    for name, result in measured["contenders"].items():
        seconds = statistics.median(result["seconds"])
        cells = [
            cell(seconds, 1e-3, 1),
            cell(result["temporary_bytes"], 1e6),
            cell(result["peak_bytes"], 1e6),
            cell(result["peak_device_bytes"], 1e6),
            cell(result["compile_seconds"], 1, 1),
            cell(measured["operations"] / seconds, rate / 100),
        ]
        lead = "  {1:.2f} ({0:.2f} to {2:.2f})".format(*result["ratio_quartiles"])
        print(f"{name:20}{''.join(cells)}{lead * (name != 'burnjax')}", flush=True)


def main() -> None:
    peers = list(CONTENDERS)[1:]
    installed = [peer for peer in peers if is_installed(peer.split("-")[0])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--bfloat16", action="store_true", help="train in mixed precision")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")  # A GPU is for the contenders' processes.
    machine, everything = measuring.describe_machine(), {}
    gpu, rate = machine["is_gpu"], machine["rate"]
    print(f"jax {jax.__version__} on {machine['device']}: {rate / 1e9:.0f} GFLOP/s")
    print(f"CPU kernels: {machine['cpu_kernels']}")
    if absent := [peer for peer in args.peers if peer not in installed]:
        print(f"Left out, because they are not installed: {', '.join(absent)}")
    present = [peer for peer in args.peers if peer in installed]
    for name in args.workloads or (GPU_WORKLOADS if gpu else WORKLOADS):
        workload = in_bfloat16(ALL_WORKLOADS[name]) if args.bfloat16 else ALL_WORKLOADS[name]
        measured = measure(workload, present, args.rounds, gpu)
        everything[workload.title] = measured | {"machine": machine}
        report(workload.title, measured, rate)
        if args.json:
            args.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
