"""Large windows give the reference's results, from a program that does not grow with them."""

import functools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.lib.stride_tricks import sliding_window_view

import burnjax as bj
from burnjax import ops
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.helpers import assert_trees_close, normal

POOLS = {
    "max": (1, lambda x, size: ops.max_pool1d(x, size)),
    "max, overlapping": (1, lambda x, size: ops.max_pool1d(x, size, 3, [(4, 2)], ceil_mode=True)),
    "max, dilated": (1, lambda x, size: ops.max_pool1d(x, size, 2, 3, 2)),
    "max, 2-d": (2, lambda x, size: ops.max_pool2d(x, (size, size - 1), 2, 1)),
    "avg, overlapping": (1, lambda x, size: ops.avg_pool1d(x, size, size // 2, 2, False, True)),
    "avg, with gaps": (1, lambda x, size: ops.avg_pool1d(x, size, size + 2, [(1, 0)])),
    "avg, 2-d": (2, lambda x, size: ops.avg_pool2d(x, size, (1, 3))),
}


def with_gradient(name, size):
    return functools.partial(value_and_gradients, lambda x: POOLS[name][1](x, size))


@pytest.mark.parametrize("name", POOLS)
def test_the_program_does_not_grow_with_the_window(name):
    def lines(size):
        x = jax.ShapeDtypeStruct((1, 1, *[2 * size + 5] * POOLS[name][0]), jnp.float32)
        return len(str(jax.make_jaxpr(with_gradient(name, size))(x)).splitlines())

    assert lines(256) < 1.2 * lines(16)


@pytest.mark.parametrize("name", POOLS)
def test_a_large_window_has_the_reference_gradient(name):
    x = normal(2, 2, *[30] * POOLS[name][0])
    with bj.backend("reference"):
        expected = compiled(with_gradient(name, 11))(x)
    assert_trees_close(compiled(with_gradient(name, 11))(x), expected)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_large_window_is_won_by_its_first_maximum_or_nan(dilation):
    x = normal(21, 23).round()  # Full of ties.
    x[2, 4] = x[4, 2] = np.nan
    span = 8 * dilation + 1
    cells, places = (
        sliding_window_view(each, (span, span))[::2, ::2, ::dilation, ::dilation].reshape(-1, 81)
        for each in (x, np.arange(x.size).reshape(x.shape))
    )
    winners = places[np.arange(len(cells)), cells.argmax(1)]

    def run(x):
        pool = functools.partial(ops.max_pool2d, kernel_size=9, stride=2, dilation=dilation)
        dx = jax.grad(lambda x: pool(x).sum())(x)
        return pool(x), dx, *ops.max_pool2d_with_indices(x, 9, 2, 0, dilation)

    y, dx, same_y, indices = map(np.ravel, compiled(run)(x[None, None]))
    np.testing.assert_array_equal([y, same_y], [cells.max(1)] * 2)
    assert indices.tolist() == winners.tolist()
    assert dx.tolist() == np.bincount(winners, minlength=x.size).tolist()


def test_a_large_window_leaves_a_sharded_batch_where_it_is(cpus):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])
    x = jax.device_put(normal(4, 2, 40), NamedSharding(mesh, PartitionSpec("batch")))
    program = compiled(jax.grad(lambda x: (ops.max_pool1d(x, 16, 4) ** 2).sum())).lower(x).compile()
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", program.as_text())


@pytest.mark.parametrize(
    "resample",
    [
        lambda x: ops.interpolate(x, (1, 12_000), mode="bilinear"),
        lambda x: ops.adaptive_avg_pool2d(x, (1, 3001)),
    ],
    ids=["interpolate", "adaptive_avg_pool"],
)
def test_resampling_a_long_signal_builds_no_dense_matrix(resample):
    x = jax.ShapeDtypeStruct((1, 1, 1, 8000), jnp.float32)
    tracemalloc.start()
    try:
        jax.eval_shape(functools.partial(value_and_gradients, resample), x)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
