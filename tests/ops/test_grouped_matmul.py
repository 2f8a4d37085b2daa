"""The grouped product: its algorithm in jnp, and what the op suite does not ask."""

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import extend, ops, testing
from burnjax.testing.assertions import compiled
from tests.helpers import normal

BACKENDS = {
    "native": bj.Autodiff(extend.XlaBackend()),
    "tiles": bj.Autodiff(extend.XlaBackend(forbid="*native")),
    "reference": "reference",
}


@pytest.mark.slow
@pytest.mark.parametrize("check", ["matches_the_reference", "empty_and_size_one_dims"])
@pytest.mark.parametrize("tile", [2, None])
def test_the_tiles_pass_the_op_suite(tile, check):
    backend = bj.Autodiff(extend.XlaBackend(forbid="*native", max_block_size=tile))
    with bj.backend(backend):
        getattr(testing.test_all(backend, examples=4)(), f"test_{check}")("grouped_matmul")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_stays_in_its_group(backend):
    x, weight, dy = normal(9, 3), normal(4, 3, 2), normal(9, 2, seed=1)
    x[8] = dy[8] = weight[1] = weight[3] = x[0] = np.nan

    def run(x, weight, sizes):
        y, backward = jax.vjp(lambda x, weight: ops.grouped_matmul(x, weight, sizes), x, weight)
        return y, *backward(dy)

    with bj.backend(BACKENDS[backend]):
        y, dx, dweight = map(np.asarray, compiled(run)(x, weight, np.int32([2, 0, 5, 1])))
    assert np.isnan(y).any(1).nonzero()[0].tolist() == [0, 7]
    assert np.isnan(dx).any(1).nonzero()[0].tolist() == [7]
    assert np.isnan(dweight).any((1, 2)).tolist() == [True, False, False, False]
    assert not np.any([*y[8], *dx[8], *dweight[1].flat])
    np.testing.assert_allclose(y[2:7], x[2:7] @ weight[2], atol=1e-6)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([3, -1, 0], "-1 in group_sizes"),
        ([3, 1, 1], "5 in the sum of group_sizes.*4 rows"),
        ([2**31 - 1, 2**31 - 1, 3], "2147483647 in group_sizes"),
    ],
)
def test_sizes_that_do_not_fit_raise_or_give_nan(sizes, message):
    inputs = normal(4, 3), normal(3, 3, 2), np.int32(sizes)
    with pytest.raises(ValueError, match=message):
        ops.grouped_matmul(*inputs)
    assert np.isnan(jax.jit(ops.grouped_matmul)(*inputs)).all()


@pytest.mark.parametrize(
    ("x", "weight", "sizes", "message"),
    [
        ((2, 4, 3), (2, 3, 5), [1, 1], r"expected \(rows, 3\)"),
        ((4, 3), (3, 5), [1, 1], r"expected \(groups, in, out\)"),
        ((4, 3), (2, 3, 5), [1, 1, 1], r"group_sizes of shape \(3,\), but expected \(2,\)"),
        ((4, 3), (2, 3, 5), [1.0, 1.0], "expected ints"),
    ],
)
def test_wrong_arguments_are_named(x, weight, sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.grouped_matmul(normal(*x), normal(*weight), np.array(sizes))


def test_the_arithmetic_in_jnp_does_not_grow_with_the_groups():
    def operations(groups):
        shapes = ((512, 64), "float32"), ((groups, 64, 64), "float32"), ((groups,), "int32")
        with bj.backend(BACKENDS["tiles"]):
            lowered = jax.jit(ops.grouped_matmul).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
        return lowered.cost_analysis()["flops"] / (2 * 512 * 64 * 64)

    assert 1 <= operations(8) < 2.3
    assert 1 <= operations(64) < 2.3
