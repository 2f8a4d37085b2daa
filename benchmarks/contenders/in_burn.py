"""The MNIST network in Burn itself, as the Rust program in `burn/`."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY
from burnjax import store

_MANIFEST = Path(__file__).with_name("burn") / "Cargo.toml"


def has_copy(model, precision):
    return precision == "float32" and type(model).__name__ == "MnistNetwork"


class Runner:
    compile_seconds = temporary_bytes = None

    def __init__(self, source, batch, precision, backend):
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        store.save(source, folder / "model.bpk")
        np.savetxt(folder / "images", batch[0].ravel())
        np.savetxt(folder / "labels", batch[1], "%d")
        settings = map(str, (source.dropout.prob, LEARNING_RATE, WEIGHT_DECAY))
        environment = os.environ | {
            "RUSTFLAGS": "-C target-cpu=native",
        }
        cargo = ["cargo", "run", "--quiet", "--release", "--manifest-path", _MANIFEST]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # The program takes cargo's place in the process, and ends when its input does.
        self._process = subprocess.Popen(
            [*cargo, backend, *settings], cwd=folder, env=environment, **pipes
        )
        self.pid = self._process.pid

    def step(self):
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def wait(self):
        pass  # Each step has ended when it prints its loss.

    def peak_device_bytes(self):
        return None


start = Runner
