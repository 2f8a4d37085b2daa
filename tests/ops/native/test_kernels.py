"""The native kernels give the float64 reference's results and gradients."""

import numpy as np
import pytest
from hypothesis import settings

from tests.ops.native.cases import DRAWN, FULL_SIZE
from tests.ops.native.helpers import assert_close_by_norm, in_float64, natively, require_native

QUICK, ALL = range(2), range(2, settings().max_examples)
SEEDS = [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in ALL)]


@pytest.fixture(autouse=True)
def _native():
    require_native()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", DRAWN)
def test_drawn_shapes(family, seed):
    case = DRAWN[family](np.random.default_rng(seed))
    assert_close_by_norm(natively(case), in_float64(case))


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size(name):
    case = FULL_SIZE[name](np.random.default_rng(0))
    assert_close_by_norm(natively(case), in_float64(case))


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2, 3))])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("family", DRAWN)
def test_nan_and_infinity_reach_what_they_reach_in_the_reference(family, value, seed):
    rng = np.random.default_rng(seed)
    case = DRAWN[family](rng)
    # A convolution's weight also meets zeros of padding, of which the reference has more.
    spoiled = case.inputs[0 if case.force[0].startswith("native_") else seed % len(case.inputs)]
    spoiled.flat[rng.integers(spoiled.size)] = value
    for ours, theirs in zip(natively(case), in_float64(case), strict=True):
        is_finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), is_finite)
        assert_close_by_norm([ours[is_finite]], [theirs[is_finite]])
    ours, theirs = natively(case)[0], in_float64(case)[0]
    np.testing.assert_array_equal(ours[~np.isfinite(theirs)], theirs[~np.isfinite(theirs)])
