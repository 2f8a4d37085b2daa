"""Where the C++ runs, where jnp stands in for it, and that both give the same."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from burnjax import extend, nn, ops
from tests.helpers import assert_close_by_norm, drawn, normal

pytestmark = pytest.mark.usefixtures("native")

X, WEIGHT = normal(4, 6, 5, 5), normal(6, 6, 3, 3, seed=1) / 7


def block(x, weight):
    x = ops.batch_norm(ops.conv2d(x, weight, padding=1), 1 + weight[0, :, 0, 0], jnp.zeros(6))[0]
    x = ops.layer_norm(x, jnp.ones(5))
    return ops.attention(x, x, x, is_causal=True)


def loss(x, weight, block=block):
    return jnp.sin(block(x, weight)).sum()


GRADS = jax.grad(loss, (0, 1))


def kernels_in(function, *inputs):
    return set(re.findall(r"@burnjax_(\w+)", jax.jit(function).lower(*inputs).as_text()))


def assert_as_the_reference(function, *inputs):
    actual = jax.tree.leaves(jax.jit(function)(*inputs))
    with bj.backend("reference"):
        assert_close_by_norm(actual, jax.tree.leaves(jax.jit(function)(*inputs)))


def scanned(x, weight):
    return jax.lax.scan(lambda x, _: (block(x, weight), None), x, length=2)[0]


@pytest.mark.parametrize("wrapped", [block, jax.checkpoint(block), scanned])
def test_gradients_scan_and_checkpoint_keep_the_kernels(wrapped):
    function = jax.grad(functools.partial(loss, block=wrapped), (0, 1))
    assert kernels_in(function, X, WEIGHT) >= {"conv_grads", "batch_norm_bwd", "attention_bwd"}
    assert_as_the_reference(function, X, WEIGHT)


def test_vmap_and_second_derivatives():
    assert_as_the_reference(jax.vmap(GRADS, (0, None)), np.stack([X, -X]), WEIGHT)
    assert_as_the_reference(jax.grad(lambda x, w: jnp.vdot(GRADS(x, w)[0], X[::-1])), X, WEIGHT)


def test_jax_may_differentiate_and_transpose_a_kernel():
    conv = functools.partial(ops.conv2d, weight=WEIGHT, padding=1)
    expected = conv(-X), jax.vjp(conv, X)[1](X)[0]
    with bj.backend(extend.XlaBackend()):
        assert kernels_in(conv, X) == {"conv"}
        actual = jax.jvp(conv, [X], [-X])[1], jax.linear_transpose(conv, X)(X)[0]
    assert_close_by_norm(actual, expected)


def test_kernels_run_without_jit():
    expected = ops.conv2d(X, WEIGHT)
    with jax.disable_jit():
        np.testing.assert_array_equal(ops.conv2d(X, WEIGHT), expected)


def test_an_export_and_a_gpu_get_no_foreign_call():
    function = jax.jit(GRADS)
    expected, exported = function(X, WEIGHT), jax.export.export(function)(X, WEIGHT)
    assert "burnjax_" not in exported.mlir_module()
    assert_close_by_norm(exported.call(X, WEIGHT), expected)
    assert "burnjax_" not in function.trace(X, WEIGHT).lower(lowering_platforms=("cuda",)).as_text()


def test_only_float64_takes_jnp(x64):
    for dtype in (jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16):
        found = kernels_in(ops.conv2d, X.astype(dtype), WEIGHT.astype(dtype))
        assert bool(found) == (dtype != jnp.float64)


def test_several_devices_take_jnp_unless_each_has_its_own_program(cpus):
    def function(x, weight):
        return jax.grad(lambda *args: jnp.sin(ops.conv2d(*args)).sum(), (0, 1))(x, weight)

    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])
    specs, expected = (PartitionSpec("batch"), PartitionSpec()), function(X, WEIGHT)
    sharded = jax.device_put(X, NamedSharding(mesh, specs[0]))
    assert not kernels_in(function, sharded, WEIGHT)
    told = jax.jit(function, out_shardings=tuple(NamedSharding(mesh, x) for x in specs))
    assert "burnjax_" not in told.lower(X, WEIGHT).as_text()
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs))
    assert kernels_in(mapped, sharded, WEIGHT) == {"conv", "conv_grads"}
    assert_close_by_norm([*told(X, WEIGHT), *mapped(sharded, WEIGHT)], expected * 2)


def result_types(function, *inputs):
    program = function.lower(*inputs).as_text()
    (results,) = re.findall(r"@burnjax_(?:conv_grads|linear_logsumexp).* -> (.*)", program)
    return re.findall(r"tensor<(\w+)>", results)


def test_a_result_that_nothing_reads_is_not_computed():
    def by_weight(weight):
        return ops.conv2d(X, weight).sum()

    assert result_types(jax.jit(jax.grad(by_weight)), WEIGHT) == ["0xf32", "6x6x3x3xf32"]

    def head(x, weight):
        return ops.linear_cross_entropy(x, weight, np.zeros(1024, int))

    inputs = normal(1024, 4), normal(4, 4096)
    assert result_types(jax.jit(head), *inputs)[3:] == ["0xf32"] * 4
    frozen = result_types(jax.jit(jax.grad(head)), *inputs)
    assert frozen[3:6] == ["1024x4xf32", "0xf32", "0xf32"]


@pytest.mark.parametrize("config", [nn.LstmConfig, nn.GruConfig])
def test_recurrent_layers_use_their_loops(config, key):
    layer = drawn(lambda: config(3, 5, bias=True).init(key))

    def total(layer, x):
        return layer(x, lengths=np.array([4, 2]))[0].sum()

    name, x = type(layer).__name__.lower(), normal(2, 4, 3)
    assert kernels_in(jax.grad(total), layer, x) == {f"{name}_fwd", f"{name}_bwd"}
    assert_as_the_reference(total, layer, x)
