"""Draw burnjax's lead from the JSON files that the benchmark writes."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PEERS = {"flax": "Flax NNX", "equinox": "Equinox", "torch": "the fastest PyTorch"}


def draw(workloads: dict) -> Figure:
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes = figure.subplots()
    names = {name.split("-")[0] for each in workloads.values() for name in each["contenders"]}
    peers = {prefix: label for prefix, label in PEERS.items() if prefix in names}
    for place, (prefix, label) in enumerate(peers.items()):
        leads = [
            min(
                (
                    x["ratio_quartiles"]
                    for name, x in each["contenders"].items()
                    if name.startswith(prefix)
                ),
                key=lambda quartiles: quartiles[1],
                default=[np.nan] * 3,
            )
            for each in workloads.values()
        ]
        low, median, high = np.transpose(leads)
        rows = np.arange(len(leads)) + 0.27 * (place - (len(peers) - 1) / 2)
        bars = axes.barh(rows, median, 0.25, xerr=[median - low, high - median], label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.set_xlabel("burnjax's speed, as a multiple of the peer's (median and quartiles)")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/speed.png"))
    args = parser.parse_args()
    workloads = {
        name: each for path in args.results for name, each in json.loads(path.read_text()).items()
    }
    draw(workloads).savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
