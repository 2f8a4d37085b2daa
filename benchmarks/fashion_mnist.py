"""Time Fashion-MNIST to its test score, whole command against whole command."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import RETAINING


def report(title: str, arguments: list[str], variables: dict[str, str]) -> None:
    start, command = time.perf_counter(), [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    accuracy = json.loads(done.stdout)["test"]["accuracy"]
    print(f"{title:32}{time.perf_counter() - start:6.0f} s  {accuracy:.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the four IDX files")
    data = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for cache, layout in [("empty", "contiguous_format"), ("filled", "channels_last")]:
            train = ["burnjax", "train", "configs/fashion_mnist.toml", f"--set=data.path={data}"]
            train.append(f"--out={scratch}/{cache}")
            report(f"burnjax, cache {cache}", train, {"BURNJAX_CACHE": scratch})
            script = ["benchmarks.contenders.fashion_mnist_in_torch", str(data), layout]
            report(f"PyTorch, {layout}", script, RETAINING)


if __name__ == "__main__":
    main()
