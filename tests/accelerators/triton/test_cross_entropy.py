"""The fused loss gives the reference's results: on a GPU, or else in Triton's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import burnjax as bj
from burnjax import ops, testing
from burnjax.core.static import Static
from burnjax.ops._internal import kernels
from burnjax.ops.base.kernels.cross_entropy import Logits
from burnjax.testing.assertions import assert_close
from tests.accelerators.triton.helpers import assert_as_the_reference, in_triton, names
from tests.helpers import normal

pytestmark = pytest.mark.slow

KERNEL = {"cross_entropy_softmax_weights"}


def test_it_passes_the_op_suite(launches):
    suite = testing.test_all(backend := in_triton(64), examples=settings().max_examples // 2)()
    with bj.backend(backend):
        suite.test_matches_the_reference("linear_cross_entropy")
    assert names(launches) == KERNEL


def test_padding_a_bias_and_weights(launches):
    targets, hidden, bias = np.array([0, 149, -100, 77, 20, -100]), normal(6, 5), normal(150)
    hidden = np.where(targets[:, None] < 0, np.nan, hidden)
    bias = np.where(np.arange(150) // 16 == 2, -np.inf, bias)  # A whole tile.
    options = {"weights": 1 + normal(150) ** 2, "pad_tokens": (-100,)}

    def loss(hidden, weight, bias):
        return ops.linear_cross_entropy(hidden, weight, targets, bias, **options)

    assert_as_the_reference(loss, hidden, normal(5, 150), bias)
    assert names(launches) == KERNEL


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_weights_take_the_place_of_the_logits(launches, dtype):
    products = jnp.asarray(9 * normal(3, 48), dtype).at[1, 5].set(jnp.nan).at[:, 41:].set(jnp.inf)
    logits = Logits(products, None, jnp.array([0, 7, 40]), Static(41))
    backends = in_triton().inner, bj.Backend()
    with jax.numpy_rank_promotion("allow"):
        actual, expected = (kernels.softmax_weights(each, logits) for each in backends)
    assert np.isnan(actual[0].row_sum).tolist() == [False, True, False]
    others = jax.tree.map(lambda x: x[::2], (actual, expected))
    assert_close("The result", *others, "the plain kernel", max(jnp.finfo(dtype).eps, 1e-5))
    assert launches[-1]["input_output_aliases"] == {0: 0}


def test_only_the_gradients_that_are_read_are_computed(launches):
    def loss(hidden, weight):
        return ops.linear_cross_entropy(hidden, weight, np.arange(7))

    def lowered(function):
        with bj.backend(in_triton(None)):
            text = jax.jit(function).lower(normal(7, 5), normal(5, 150)).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        return any(x.endswith("-> tensor<256x5xf32>") for x in products), launches[-1]["OVERWRITES"]

    assert lowered(jax.grad(loss, (0, 1))) == (True, True)
    assert lowered(jax.grad(loss, 0)) == (False, True)  # A frozen head.
    assert lowered(loss) == (False, False)
