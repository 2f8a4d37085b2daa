"""The products for Arm, under QEMU."""

import shutil
import subprocess
from pathlib import Path

import pytest

from burnjax.ops.backends.xla.native import build

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, EMULATOR])), reason=f"Needs {COMPILER} and {EMULATOR}."
)
@pytest.mark.parametrize("name", ["neon", "neon_bf16"])
def test_each_format_of_weight_gives_the_product(name, tmp_path):
    names = "block_product", "few_rows", "pool", "product", "runtime", "weight"
    sources = [build.SOURCE / f"{x}.cc" for x in names]
    sources.append(Path(__file__).with_name("product_checks.cc"))
    flags = "-std=c++17", "-O1", "-static", "-pthread", build.INSTRUCTION_SETS[name][0]
    subprocess.check_call([COMPILER, *flags, "-I", build.SOURCE, *sources, "-o", tmp_path / name])
    lines = subprocess.check_output([EMULATOR, "-cpu", "max", tmp_path / name], text=True)
    found = dict(map(str.split, lines.splitlines()))
    assert int(found["dot_products"]) == name.endswith("bf16")
    assert float(found["error"]) < 1e-5
