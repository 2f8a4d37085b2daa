"""The backends whose arithmetic another library does."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import burnjax as bj
from burnjax import ops, testing
from tests.helpers import needs_torch

EXAMPLES = settings().max_examples // 12
# The ops of the main kernels, and formulas of several kinds.
SAMPLE = """attention avg_pool2d batch_norm conv2d conv_transpose1d cross_entropy cumsum gelu
layer_norm matmul max_pool2d remainder scatter softmax sort"""


@pytest.mark.slow
@pytest.mark.parametrize("op", SAMPLE.split())
@pytest.mark.parametrize("name", ["ndarray", pytest.param("tch", marks=needs_torch)])
def test_a_sample_of_ops_matches_the_reference(name, op):
    with bj.backend(name):
        testing.test_all(name, examples=2 * EXAMPLES)().test_matches_the_reference(op)


class RulesAreShared:
    """The rules are those of xla, where these tests run. The thorough profile repeats them."""

    if EXAMPLES == 1:
        test_matches_finite_differences = test_composes_with_transforms = None
        test_stays_on_its_device_and_in_16_bits = test_empty_and_size_one_dims = None


@pytest.mark.slow
@pytest.mark.release
class TestNdArray(RulesAreShared, testing.test_all("ndarray", examples=EXAMPLES)):
    pass


@pytest.mark.slow
@pytest.mark.release
@needs_torch
class TestTch(RulesAreShared, testing.test_all("tch", examples=EXAMPLES)):
    pass


@pytest.mark.parametrize(
    ("name", "library"), [("ndarray", "numpy"), pytest.param("tch", "torch", marks=needs_torch)]
)
def test_the_library_computes_the_forward_pass(name, library, monkeypatch):
    def network(x):
        y = ops.max_pool2d(ops.gelu(ops.conv2d(x, jnp.ones((2, 1, 2, 2)))), 2)
        return ops.softmax(ops.linear(ops.flatten(y, 1), jnp.ones((2, 3))), 1)

    with bj.backend(name):
        program = str(jax.make_jaxpr(network)(jnp.ones((1, 1, 3, 3))))
        arrays = type(bj.core.backend_registry.current_backend().inner.xp)
        monkeypatch.setattr(arrays, "erf", lambda _, x: x * 0 + len(type(x).__module__))
        assert ops.erf(1.0) == len(library)
    for arithmetic in ("conv_general_dilated", "dot_general", "reduce_window", "erf ", "exp "):
        assert f"= {arithmetic}" not in program


@pytest.mark.parametrize("name", ["ndarray", pytest.param("tch", marks=needs_torch)])
def test_float64_16_bits_vmap_and_another_device(name, x64, cpus):
    x = jax.device_put(np.array([[1e-12, 2.0]]), cpus[1])
    with bj.backend(name):
        assert ops.add_scalar(x, 1)[0, 0] == 1 + 1e-12
        assert ops.exp(x.astype("bfloat16")).dtype == "bfloat16"
        gradient = jax.vmap(jax.grad(lambda x: ops.sum(ops.mul(x, x))))(x)
    assert gradient.tolist() == [[2e-12, 4]]
    assert ops.device(gradient) == cpus[1]


def test_without_pytorch_the_tch_backend_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import burnjax; burnjax.backend('tch')"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "burnjax[torch]" in errors.splitlines()[-1]
