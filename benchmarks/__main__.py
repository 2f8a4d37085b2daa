"""Time whole float32 training steps in burnjax, Flax NNX, Equinox and PyTorch."""

import argparse
import json
import statistics
from pathlib import Path

import jax
import numpy as np

from benchmarks import measuring
from benchmarks.contenders import in_equinox
from benchmarks.measuring import CONTENDERS
from benchmarks.workloads import ODD_WORKLOADS, WORKLOADS, Workload
from burnjax.run.provenance import environment

ALL_WORKLOADS = WORKLOADS | ODD_WORKLOADS


def measure(workload: Workload, peers: list[str], rounds: int) -> dict:
    batch, key = workload.batch(), jax.random.key(0)
    if batch[0].ndim != 4:
        peers = [peer for peer in peers if peer != "torch-channels-last"]
    model = workload.init(key)
    if type(model).__name__ not in in_equinox.COPIES:
        peers = [peer for peer in peers if peer != "equinox"]
    contenders = ["burnjax", *peers]
    if workload.init_without_dropout:
        plain = workload.init_without_dropout(key)
        measuring.check_same_losses(measuring.race(contenders, plain, batch, rounds=0))
    results = measuring.race(contenders, model, batch, rounds)
    if not workload.init_without_dropout:
        measuring.check_same_losses(results)
    for result in results.values():
        ratios = np.divide(result["seconds"], results["burnjax"]["seconds"])
        result["ratio_quartiles"] = np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()
    return {"operations": measuring.nominal_operations(model, batch[0]), "contenders": results}


def report(title: str, measured: dict, rate: float) -> None:
    def cell(value: float | None, unit: float, digits: int = 0) -> str:
        return f"{'' if value is None else f'{value / unit:.{digits}f}':>10}"

    columns = ["ms a step", "temp MB", "peak MB", "compile s", "% of rate"]
    print(f"\n{title:20}{''.join(f'{each:>10}' for each in columns)}  burnjax's lead (quartiles)")
    for name, result in measured["contenders"].items():
        seconds = statistics.median(result["seconds"])
        cells = [
            cell(seconds, 1e-3, 1),
            cell(result["temporary_bytes"], 1e6),
            cell(result["peak_bytes"], 1e6),
            cell(result["compile_seconds"], 1, 1),
            cell(measured["operations"] / seconds, rate / 100),
        ]
        lead = "  {1:.2f} ({0:.2f} to {2:.2f})".format(*result["ratio_quartiles"])
        print(f"{name:20}{''.join(cells)}{lead * (name != 'burnjax')}", flush=True)


def main() -> None:
    peers = list(CONTENDERS)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    args = parser.parse_args()

    print(f"CPU kernels: {environment()['cpu_kernels']}")  # Built now, and not in a timed compile.
    rate, everything = measuring.product_rate(), {}
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}: {rate / 1e9:.0f} GFLOP/s")
    for name in args.workloads:
        workload = ALL_WORKLOADS[name]
        everything[workload.title] = measure(workload, args.peers, args.rounds)
        report(workload.title, everything[workload.title], rate)
        if args.json:
            args.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
