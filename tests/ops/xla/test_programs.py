"""What the tuned paths compile to: on other platforms, when sharded, and in memory."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from benchmarks.contenders import in_burnjax
from benchmarks.workloads import WORKLOADS
from burnjax import extend, models, ops
from burnjax.testing.assertions import compiled
from tests.helpers import assert_close_by_norm, assert_trees_close, normal
from tests.ops.xla.helpers import IN_JNP

WEIGHT = normal(24, 16, 3, 3) / 12


def conv_and_gradients(x, weight, **options):
    y, backward = jax.vjp(functools.partial(ops.conv2d, padding=1, **options), x, weight)
    return y, *backward(jnp.sin(y))


def on_reference(function, *inputs):
    with bj.backend("reference"):
        return function(*inputs)


def algorithms_of(function, *inputs):
    return {x.algorithm for x in IN_JNP.explain(function, *inputs, platform="cpu")}


def for_cuda(function, *inputs):
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("channels", "groups", "stride"), [(48, 1, 1), (16, 1, 2), (48, 48, 1)])
def test_a_gpu_gets_the_native_convolution(channels, groups, stride):
    function = functools.partial(conv_and_gradients, groups=groups, stride=stride)
    program = for_cuda(function, normal(12, channels, 32, 32), normal(48, channels // groups, 3, 3))
    assert program.count("stablehlo.convolution") == 3


@pytest.mark.slow
def test_a_gpts_memory_grows_with_its_length_and_not_with_the_square(key, cpus):
    def temporary_bytes(steps):
        config = models.GptConfig(
            vocab_size=4099, max_length=steps, d_model=32, n_heads=4, n_layers=1, dropout=0.1
        )
        state = jax.eval_shape(lambda: in_burnjax.initial_state(config.init(key)))
        tokens = jax.device_put(np.zeros((1, steps), np.int32), cpus[0])
        program = compiled(in_burnjax.step).lower(state, tokens, tokens).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(5120) < 6 * temporary_bytes(1024)


def test_a_symbolic_batch_takes_the_plain_path(key):
    model = models.ConvNetConfig((1, 8, 8), 3).init(key).valid()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1, 8, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: model(x)))(shape)
    assert_trees_close(exported.call(normal(5, 1, 8, 8)), model(normal(5, 1, 8, 8)))


@pytest.fixture
def mesh(cpus):
    return jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])


def attention_and_gradients(x, bias):
    padded = x[:, :1, None, :, 0] > 1
    y, backward = jax.vjp(lambda x, bias: ops.attention(x, x, x, padded, bias), x, bias)
    return y, *backward(jnp.sin(y))


def loss_and_gradients(x, weight):
    def loss(x, weight):
        return ops.linear_cross_entropy(x, weight, (x[..., 0] > 0).astype(int))

    return jax.grad(loss, (0, 1))(x, weight)


@pytest.mark.parametrize(
    ("algorithm", "function", "shape", "weight"),
    [
        ("im2col", conv_and_gradients, (14, 16, 32, 32), WEIGHT),
        ("winograd_f4", conv_and_gradients, (14, 32, 48, 48), normal(32, 32, 3, 3) / 17),
        ("query_blocks", attention_and_gradients, (6, 2, 400, 8), normal(400, 400)),
        (
            "depthwise",
            functools.partial(conv_and_gradients, groups=16),
            (14, 16, 32, 32),
            WEIGHT[:16, :1],
        ),
        ("precomputed_grads", loss_and_gradients, (6, 200, 8), normal(8, 2000)),
    ],
)
def test_a_sharded_batch_is_not_gathered(mesh, algorithm, function, shape, weight):
    x = normal(*shape)
    assert algorithm in algorithms_of(function, x, weight)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    program = jax.jit(function).lower(sharded, weight).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_close_by_norm(program(sharded, weight), on_reference(jax.jit(function), x, weight))


def test_weight_gradients_are_summed_under_shard_map(mesh):
    rows, x = PartitionSpec("batch"), normal(14, 16, 32, 32)
    specs = {"in_specs": (rows, PartitionSpec()), "out_specs": (rows, rows, PartitionSpec())}
    mapped = jax.jit(jax.shard_map(conv_and_gradients, mesh=mesh, **specs))
    assert "im2col" in algorithms_of(mapped, x, WEIGHT)
    assert_close_by_norm(mapped(x, WEIGHT), on_reference(conv_and_gradients, x, WEIGHT))


@pytest.mark.parametrize("forbid", [[], ["*native"]], ids=["default", "jnp"])
def test_no_transpose_is_left_between_layers(key, cpus, forbid):
    workload = WORKLOADS["mnist"]
    state = jax.eval_shape(lambda: in_burnjax.initial_state(workload.init(key)))
    batch = jax.device_put(workload.batch(), cpus[0])

    def moved_images(*forbid):
        # Only the compiled program shows what XLA has cancelled.
        with bj.backend(bj.Autodiff(extend.XlaBackend(forbid=forbid))):
            program = jax.jit(in_burnjax.step).lower(state, *batch).compile().as_text()
        return re.findall(r"f32\[(64,\d+,\d+,\d+)\](?:\S* transpose\(|\{(?!3,2,1,0))", program)

    assert set(moved_images(*forbid)) <= {"64,28,28,1"}  # The input itself must move.
    assert set(moved_images(*forbid, "channels_last")) - {"64,28,28,1"}


def test_flattening_large_images_keeps_their_order_and_their_sharding(mesh):
    def flatten_and_back(x):
        y, backward = jax.vjp(lambda x: ops.flatten(x, 1), x)
        return y, *backward(2 * y)

    x = normal(14, 16, 20, 15)
    assert "lone_transpose" in algorithms_of(flatten_and_back, x)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    program = jax.jit(flatten_and_back).lower(sharded).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
    assert_trees_close(program(sharded), (x.reshape(14, -1), 2 * x), 0)
    assert_trees_close(jax.vmap(flatten_and_back)(x[None])[1], 2 * x[None], 0)
    assert_trees_close(jax.grad(lambda x: flatten_and_back(x)[1].sum())(x), 2 + 0 * x, 0)
