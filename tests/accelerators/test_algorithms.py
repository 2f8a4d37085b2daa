"""The jnp algorithms of GPUs and TPUs give the reference's results, on whatever device is here."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import settings
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import burnjax as bj
from burnjax import models, ops, testing, train
from burnjax.models import rematerialization
from burnjax.testing.assertions import compiled, uneven_like, value_and_gradients
from tests.accelerators.helpers import IN_JNP, IN_TINY_BLOCKS, PRECOMPUTING, AsOnAGpu
from tests.helpers import assert_close_by_norm, normal
from tests.ops.xla.helpers import choices

EXAMPLES = settings().max_examples // 3
OPS = ["attention", "batch_norm", "conv1d", "conv2d", "conv_transpose2d"]
OPS += ["group_norm", "layer_norm", "linear_cross_entropy"]
CHECKS = [
    "matches_the_reference",
    "matches_finite_differences",
    "empty_and_size_one_dims",
    pytest.param("composes_with_transforms", marks=pytest.mark.release),
    "stays_on_its_device_and_in_16_bits",
]


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("op", "backend"),
    [*((op, IN_TINY_BLOCKS) for op in OPS), ("linear_cross_entropy", PRECOMPUTING)],
    ids=[*OPS, "precomputed_grads"],
)
def test_they_pass_the_op_suite(op, backend, check):
    suite = testing.test_all(backend, examples=EXAMPLES, second_order=True)()
    with bj.backend(backend):
        getattr(suite, f"test_{check}")(op)


def attend(x, kv):
    options = {"is_causal": True, "dropout": 0.1, "dropout_key": jax.random.key(0)}
    return ops.attention(x, kv, -kv, (kv[:, :1, None, :, 0] > 1), **options)


def loss(x, weight, **options):
    targets = np.arange(x[..., 0].size).reshape(x.shape[:-1]) * 7 % weight.shape[1]
    return ops.linear_cross_entropy(x, weight, targets, **options)


def grouped_conv(x, weight):
    return ops.conv2d(x, weight, stride=2, padding=1, groups=2)


def batch_norm(x, gamma):
    return ops.batch_norm(x, gamma, gamma, rows=np.arange(len(x)) > 0)


CALLS = {
    "attention_bwd": ("large_blocks", attend, (4, 4, 600, 8), (4, 2, 600, 8)),
    "linear_logsumexp_with_grads": ("large_blocks", loss, (4, 300, 8), (8, 2000)),
    "linear_logsumexp_bwd": (
        "large_blocks",
        functools.partial(loss, reduction="none"),
        (4, 300, 8),
        (8, 2000),
    ),
    "conv_weight_grad": ("linear_transpose", grouped_conv, (4, 6, 9, 9), (4, 3, 3, 3)),
    "batch_norm_bwd": ("one_pass", batch_norm, (4, 6, 9, 9), (6,)),
}


def on(backend, function, *inputs):
    with bj.backend(backend):
        return jax.tree.leaves(compiled(functools.partial(value_and_gradients, function))(*inputs))


@pytest.mark.parametrize("kernel", CALLS)
def test_a_sharded_batch_is_not_gathered(cpus, kernel):
    algorithm, function, *shapes = CALLS[kernel]
    inputs = [normal(*shape) for shape in shapes]
    for platform in ("cuda", "tpu"):
        assert choices(function, *inputs, platform=platform)[kernel] == algorithm
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=cpus[:2])
    specs = [PartitionSpec(*["batch"] * (x.shape[:1] == (4,) and x.size > 200)) for x in inputs]
    sharded = jax.device_put(inputs, [NamedSharding(mesh, spec) for spec in specs])
    with bj.backend(IN_JNP):
        program = compiled(functools.partial(value_and_gradients, function))
        program = program.lower(*sharded).compile()
    moved = re.findall(r"\[([\d,]*)\]\S* (?:all-gather|all-to-all)\(", program.as_text())
    # BatchNorm's one value of each row and channel, and each device's sums by channel.
    assert set(moved) <= {"4,6", "2,1,1,6"}
    assert_close_by_norm(jax.tree.leaves(program(*sharded)), on("reference", function, *inputs))


def errors(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return [np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in pairs]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_attention_in_16_bits_errs_by_a_rounding_or_two(dtype):
    x, kv = (jnp.asarray(normal(2, heads, 300, 24), dtype) for heads in (4, 2))
    expected = on("reference", attend, np.float32(x), np.float32(kv))
    assert max(errors(on(IN_JNP, attend, x, kv), expected)) < jnp.finfo(dtype).eps


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_bias_in_16_bits_gets_a_gradient_that_is_rounded_once(dtype):
    inputs = [jnp.asarray(normal(*shape), dtype) for shape in [(300, 2), (2, 3), (3,)]]
    assert choices(ops.linear, *inputs, platform="cuda")["channel_sum"] == "one_pass"
    y, *_, dbias = on(IN_JNP, ops.linear, *inputs)
    np.testing.assert_array_equal(dbias, np.float64(uneven_like([y])[0]).sum(0).astype(dtype))


def test_layer_norm_keeps_its_digits_under_a_large_mean():
    x, gamma = 1e4 + normal(50, 33), normal(33)
    actual = on(IN_JNP, ops.layer_norm, x, gamma, gamma)
    assert_close_by_norm(actual, on("reference", ops.layer_norm, x - 1e4, gamma, gamma))


class WithoutTheFallback(AsOnAGpu):
    def linear_logsumexp_bwd(self, precomputed, *args):
        grads = super().linear_logsumexp_bwd(precomputed, *args)
        return grads if precomputed else jax.tree.map(lambda x: x * jnp.nan, grads)


def test_a_learners_step_never_computes_its_logits_again(key):
    """So `benchmarks.compiled` does not count that branch."""
    tokens = np.where(np.arange(12) < np.array([[12], [4], [8]]), np.arange(12) % 7 + 1, 0)
    model = models.GptConfig(vocab_size=9, d_model=8, n_heads=1, n_layers=1).init(key)
    loss = functools.partial(train.language_modelling, pad_tokens=(0,))
    step = train.Step(loss, optax.sgd(0.1), precision="bfloat16")
    with bj.backend(bj.Autodiff(WithoutTheFallback(force="precomputed_grads"))):
        state, _ = compiled(step)(step.init(model), tokens)
    before, after = (jax.tree.leaves(x.params()) for x in (model, state.model))
    assert all(np.isfinite(x).all() for x in after)
    assert any((x != y).any() for x, y in zip(before, after, strict=True))


def test_a_confident_loss_in_bfloat16_keeps_its_small_gradient():
    table = jnp.asarray(3 * np.eye(8), "bfloat16")  # Its logits need no rounding.
    x = jnp.asarray(np.tile(np.eye(8), (2, 1)) * 2.75, "bfloat16")

    def loss(x, table):
        return ops.linear_cross_entropy(x, table, np.arange(16) % 8, dtype="float32")

    expected = on("reference", loss, np.float32(x), np.float32(table))
    assert expected[0] < 0.002
    assert max(errors(on(PRECOMPUTING, loss, x, table), expected)) < jnp.finfo("bfloat16").eps


def test_batch_norm_keeps_its_variance_under_a_large_mean_and_nan_padding():
    x = 1000 + normal(8, 3, 16, 16)
    x[0] = np.nan
    with bj.backend(IN_JNP):
        _, mean, variance = batch_norm(x, np.ones(3, np.float32))
    np.testing.assert_allclose(mean, np.float64(x[1:]).mean((0, 2, 3)), 1e-7)
    np.testing.assert_allclose(variance, np.float64(x[1:]).var((0, 2, 3)), 1e-5)


@pytest.mark.slow
def test_a_residual_block_that_recomputes_keeps_less_and_has_the_same_gradient(key, monkeypatch):
    block = models.ResNetConfig(width=4).init(key).stages[1][0]
    x, dy = normal(3, 4, 6, 6), normal(3, 8, 3, 3)

    def run(branch):
        monkeypatch.setattr(
            rematerialization.lax,
            "platform_dependent",
            lambda *args, **branches: branches[branch if args else "default"](*args),
        )

        def function(params):
            return block.with_params(params).apply(x)

        y, pullback, updated = jax.jit(functools.partial(jax.vjp, function, has_aux=True))(
            block.params()
        )
        kept = sum(each.size for each in jax.tree.leaves(pullback))
        return kept, jax.tree.leaves((y, jax.jit(lambda f: f(dy))(pullback), updated))

    with bj.backend("reference"):
        (plain_size, plain), (size, recomputed) = run("cpu"), run("default")
    assert size <= plain_size - dy.size
    for got, wanted in zip(recomputed, plain, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
