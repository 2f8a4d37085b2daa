"""What a fresh process loads."""

import subprocess
import sys

import pytest

LEAN = """
import sys
import burnjax.data, burnjax.store, burnjax.train

heavy = {"pyarrow", "PIL", "array_api_compat", "cbor2"} & sys.modules.keys()
assert not heavy, heavy
assert set(burnjax.data.__all__) <= set(dir(burnjax.data))
from burnjax.data import *
assert {"pyarrow", "PIL"} <= sys.modules.keys()
"""
BACKENDS = """
import sys
import burnjax as bj

class Scale(bj.Module):
    factor: bj.Param

Scale(bj.Param(2.0)).to_device("cpu")
assert "burnjax.ops" not in sys.modules
sys.modules["array_api_compat"] = None
with bj.backend("ndarray"):
    assert bj.ops.relu(-1.0) == 0
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(LEAN, id="training loads neither Arrow nor Pillow"),
        pytest.param(BACKENDS, id="core needs no ops until a backend is named"),
    ],
)
def test_a_fresh_process(program):
    subprocess.run([sys.executable, "-c", program], check=True)
