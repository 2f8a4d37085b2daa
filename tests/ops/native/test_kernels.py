"""The native kernels give the float64 reference's results and gradients."""

import functools
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

import burnjax as bj
from burnjax import extend, ops, testing
from burnjax.ops._internal import linear_transposed
from tests.helpers import assert_close_by_norm
from tests.ops.native.cases import DRAWN, FULL_SIZE, Case
from tests.ops.native.helpers import in_float64, natively

pytestmark = pytest.mark.usefixtures("native")

SEEDS = [
    pytest.param(x, marks=[pytest.mark.slow] * (x > 0) + [pytest.mark.release] * (x > 3))
    for x in range(settings().max_examples)
]
OPS = [
    *("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "max_pool2d"),
    *("batch_norm", "layer_norm", "rms_norm", "group_norm", "attention", "gated_delta_rule"),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", DRAWN)
def test_drawn_shapes(family, seed):
    case = DRAWN[family](np.random.default_rng(seed))
    assert_close_by_norm(natively(case), in_float64(case))


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
@pytest.mark.parametrize("family", DRAWN)
def test_bfloat16_is_summed_in_float32(family, seed):
    """So a result has only the roundings of its op's few steps, however many terms it has."""
    case = DRAWN[family](np.random.default_rng(seed))
    case = case._replace(inputs=[x.astype(jnp.bfloat16) for x in case.inputs])
    in_float32 = case._replace(inputs=[x.astype(np.float32) for x in case.inputs])
    actual, expected = natively(case), natively(in_float32)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.dtype == jnp.bfloat16 or number < len(actual) - len(case.inputs)
        error, size = np.linalg.norm(ours.astype(np.float32) - theirs), np.linalg.norm(theirs)
        assert error <= 4 * 2**-8 * size, f"Result {number} is off by {error / size:.2g}."


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (5, 70), (13, 2), (36, 98), (7, 33)])
def test_few_rows_of_bfloat16_are_rounded_only_once(rows, depth):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-9, 9, x).astype(jnp.bfloat16) for x in ((rows, depth), (51, depth))]
    case = Case(linear_transposed, inputs, ("*native",))
    np.testing.assert_array_equal(natively(case)[0], in_float64(case)[0].astype(jnp.bfloat16))


def test_a_confident_loss_in_bfloat16_keeps_its_small_gradient():
    inputs = [x.astype(jnp.bfloat16) for x in (np.tile(np.eye(8), (2, 1)) * 2.75, 3 * np.eye(8))]
    loss = functools.partial(ops.linear_cross_entropy, targets=np.arange(16) % 8, dtype="float32")
    case = Case(loss, inputs, ("native", "precomputed_grads"))
    for ours, theirs in zip(natively(case), in_float64(case), strict=True):
        assert np.linalg.norm(ours.astype(float) - theirs) < 2**-7 * np.linalg.norm(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size(name):
    case = FULL_SIZE[name](np.random.default_rng(0))
    assert_close_by_norm(natively(case), in_float64(case))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
@pytest.mark.parametrize("value", [pytest.param(np.nan, marks=pytest.mark.slow), np.inf])
# In the delta rule they also reach earlier steps of their chunk, and its size is the algorithm's.
@pytest.mark.parametrize("family", [x for x in DRAWN if x != "delta_rule"])
def test_nan_and_infinity_reach_what_they_reach_in_the_reference(family, value, seed):
    rng = np.random.default_rng(seed)
    case = DRAWN[family](rng)
    # A weight or a cotangent also meets a convolution's padding, which XLA may or may not skip.
    while "conv_transpose" in repr(case.function):
        case = DRAWN[family](rng)
    spoiled = case.inputs[0 if "conv" in repr(case.function) else seed % len(case.inputs)]
    spoiled.flat[rng.integers(spoiled.size)] = value
    # XLA may run groups as one convolution with zeros between, which would spread a NaN to all.
    # And JAX's own gradients let one through a mask, which the hand-written rules do not.
    is_grouped = getattr(case.function, "keywords", {}).get("groups", 1) > 1
    actual = natively(case)
    expected = in_float64(case, "ndarray" if is_grouped else bj.Autodiff(bj.Backend()))
    for ours, theirs in zip(actual, expected, strict=True):
        is_finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), is_finite)
        assert_close_by_norm([ours[is_finite]], [theirs[is_finite]])
    spread = ~np.isfinite(expected[0])
    np.testing.assert_array_equal(actual[0][spread], expected[0][spread])


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_the_op_suite(op):
    """It has the empty, tiny and ill-fitting calls, and the other dtypes."""
    backend = bj.Autodiff(extend.XlaBackend(force="*native", max_block_size=2))
    with bj.backend(backend):
        testing.test_all(
            backend, examples=settings().max_examples // 3
        )().test_matches_the_reference(op)


_DIGEST = """
import hashlib, numpy as np, psutil
from tests.ops.native.cases import FULL_SIZE
from tests.ops.native.helpers import natively
digest = hashlib.sha256()
for name, make in FULL_SIZE.items():
    for result in natively(make(np.random.default_rng(0))):
        digest.update(result.tobytes())
print(digest.hexdigest(), psutil.Process().num_threads())
"""


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads():
    def run(threads):
        variables = os.environ | {"NPROC": str(threads)}  # It sizes XLA's thread pool.
        return subprocess.check_output([sys.executable, "-c", _DIGEST], env=variables).split()

    (one, few), (other, many) = run(1), run(7)
    assert int(few) < int(many)
    assert one == other
