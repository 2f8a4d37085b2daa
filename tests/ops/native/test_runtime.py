"""The threads and the buffer pool under the kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from burnjax.ops.backends.xla.native import build


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="Needs /proc and c++."
)
def test_helpers_pass_on_exceptions_the_join_sleeps_and_the_pool_lets_go(native, tmp_path):
    sources = [build.SOURCE / f"{name}.cc" for name in ("pool", "runtime")]
    sources.append(Path(__file__).with_name("runtime_checks.cc"))
    flags = "-std=c++17", "-pthread", build.INSTRUCTION_SETS[native.instruction_set][0]
    program = tmp_path / "checks"
    subprocess.check_call(["c++", *flags, "-I", build.SOURCE, *sources, "-o", program])
    lines = subprocess.check_output(program, text=True).splitlines()
    found = {name: int(number) for name, number in map(str.split, lines)}
    assert found["thrown"] == 42
    assert found["busy_milliseconds"] < 30  # Of CPU time, in a wait of 300.
    assert found["kept_mebibytes"] >= 380  # Of 384.
    assert found["beside_another_size"] <= 256 + 8
    assert found["after_a_pause"] <= 8
    assert found["later_faults"] < 10  # A step touches 1,280 pages.
