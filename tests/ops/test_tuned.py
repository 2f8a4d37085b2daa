"""The CPU algorithms: that they are right, and chosen only where they belong."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from benchmarks.mnist_network import build_network, in_burnjax, in_flax
from burnjax import models, ops
from tests.helpers import assert_trees_close, normal

WEIGHT = normal(16, 16, 3, 3) / 12


def conv_and_gradients(x, weight, **options):
    y, backward = jax.vjp(functools.partial(ops.conv2d, padding=1, **options), x, weight)
    return y, *backward(jnp.sin(y))


def on_reference(function, *inputs):
    with bj.backend("reference"):
        return function(*inputs)


def assert_close_by_norm(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("batch", "channels", "side", "stride"), [(12, 16, 32, 1), (13, 16, 33, 2), (7, 1, 160, 1)]
)
def test_convolution_in_blocks_matches_the_reference(batch, channels, side, stride):
    function = jax.jit(functools.partial(conv_and_gradients, stride=stride))
    inputs = normal(batch, channels, side, side), WEIGHT[:, :channels]
    assert "while" in function.trace(*inputs).lower(lowering_platforms=("cpu",)).as_text()
    assert_close_by_norm(function(*inputs), on_reference(function, *inputs))


def test_a_gpu_gets_the_native_convolution():
    traced = jax.jit(conv_and_gradients).trace(normal(12, 16, 32, 32), WEIGHT)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.convolution") == 3
    assert "while" not in program


def test_a_symbolic_batch_takes_the_plain_path(key):
    model = models.ConvNetConfig((1, 8, 8), 3).init(key).valid()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1, 8, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: model(x)))(shape)
    assert_trees_close(exported.call(normal(5, 1, 8, 8)), model(normal(5, 1, 8, 8)))


@pytest.fixture
def mesh(cpus):
    return jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])


def test_a_sharded_batch_is_not_gathered(mesh):
    x = normal(14, 16, 32, 32)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = jax.jit(conv_and_gradients).lower(sharded, WEIGHT).compile()
    assert "while" in compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert_close_by_norm(compiled(sharded, WEIGHT), on_reference(conv_and_gradients, x, WEIGHT))


def test_weight_gradients_are_summed_under_shard_map(mesh):
    rows, x = PartitionSpec("batch"), normal(14, 16, 32, 32)
    specs = {"in_specs": (rows, PartitionSpec()), "out_specs": (rows, rows, PartitionSpec())}
    mapped = jax.jit(jax.shard_map(conv_and_gradients, mesh=mesh, **specs))
    assert_close_by_norm(mapped(x, WEIGHT), on_reference(conv_and_gradients, x, WEIGHT))


@pytest.fixture
def mnist_inputs():
    return build_network(dropout=0.0), jnp.asarray(normal(64, 1, 28, 28)), jnp.arange(64) % 10


def test_no_transpose_is_left_between_layers(mnist_inputs, cpus):
    step, state, batch = in_burnjax(*mnist_inputs)
    program = jax.jit(step).lower(*jax.device_put((state, *batch), cpus[0])).compile().as_text()
    moved = re.findall(r"f32\[(64,\d+,[\d,]+)\]\S* (?:transpose|copy)\(", program)
    # What remains is the flatten, which must give Burn's channels-first order.
    assert set(moved) == {"64,24,484", "64,484,24"}


def test_the_benchmark_compares_one_network(mnist_inputs):
    losses = []
    for step, state, batch in (in_burnjax(*mnist_inputs), in_flax(*mnist_inputs)):
        state, first = jax.jit(step)(state, *batch)
        losses.append([first, jax.jit(step)(state, *batch)[1]])
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_flattening_large_images_keeps_their_order_and_their_sharding(mesh):
    def flatten_and_back(x):
        y, backward = jax.vjp(lambda x: ops.flatten(x, 1), x)
        return y, *backward(2 * y)

    x = normal(14, 16, 20, 15)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = jax.jit(flatten_and_back).lower(sharded).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert_trees_close(compiled(sharded), (x.reshape(14, -1), 2 * x), 0)
    assert_trees_close(jax.vmap(flatten_and_back)(x[None])[1], 2 * x[None], 0)
    assert_trees_close(jax.grad(lambda x: flatten_and_back(x)[1].sum())(x), 2 + 0 * x, 0)
