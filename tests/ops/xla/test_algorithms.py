"""The CPU algorithms give the reference's results.

First on the suite's small calls, with each algorithm forced and its blocks made tiny. Then at
sizes that reach them unaided.
"""

import functools

import jax
import numpy as np
import pytest
from hypothesis import settings
from jax.extend.core import jaxprs_in_params

import burnjax as bj
from burnjax import nn, ops, testing
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.helpers import assert_close_by_norm, drawn, normal
from tests.ops.xla.helpers import choices, forcing

EXAMPLES = settings().max_examples // 3
IN_BLOCKS, PRECOMPUTING = forcing("im2col", "query_blocks"), forcing("precomputed_grads")


@pytest.mark.slow
@pytest.mark.parametrize("check", ["matches_the_reference", "matches_finite_differences"])
@pytest.mark.parametrize(
    ("op", "backend"),
    [
        ("conv2d", IN_BLOCKS),
        ("conv_transpose1d", IN_BLOCKS),
        ("attention", IN_BLOCKS),
        ("linear_cross_entropy", IN_BLOCKS),
        ("linear_cross_entropy", PRECOMPUTING),
    ],
    ids=["conv2d", "conv_transpose1d", "attention", "class_blocks", "precomputed_grads"],
)
def test_blocks_pass_the_op_suite(op, backend, check):
    with bj.backend(backend):
        getattr(testing.test_all(backend, examples=EXAMPLES)(), f"test_{check}")(op)


@pytest.mark.parametrize(
    "cotangent", [[2, 2, 5, 2, 2], [2, 2, 2, 2, 2.001], [1, 0, 0, 0, 0], [0] * 5]
)
def test_precomputed_gradients_hold_whatever_the_cotangent(cotangent):
    def losses(x, weight, bias):
        options = {"pad_tokens": [9], "reduction": "none", "will_reduce": True}
        return ops.linear_cross_entropy(x, weight, np.array([0, 2, 9, 2, 1]), bias, **options)

    def gradients(cotangent, *operands):
        return jax.vjp(losses, *operands)[1](cotangent)

    operands = normal(5, 2), normal(2, 3), normal(3)
    chosen = PRECOMPUTING.inner.explain(gradients, np.float32(cotangent), *operands, platform="cpu")
    assert ("linear_logsumexp_bwd", "precomputed_grads") in [choice[:2] for choice in chosen]
    with bj.backend(PRECOMPUTING):
        testing.check_gradients(gradients, np.float32(cotangent), *operands)


def test_a_long_loss_keeps_its_digits_and_never_holds_all_its_logits():
    targets = np.arange(1031) * 7 % 2053

    def loss(x, weight, bias):
        return ops.linear_cross_entropy(x, weight, targets, bias, smoothing=0.1, pad_tokens=[7])

    inputs = normal(1031, 8), normal(8, 2053), normal(2053)
    assert choices(loss, *inputs)["linear_logsumexp_fwd"] == "precomputed_grads"
    assert_close_to_the_reference(loss, *inputs)
    assert largest_array(loss, *inputs) <= 1031 * 512


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.conv1d(x, x[:, :, :2]), (3, 2, 4)),
        (lambda x: ops.attention(x, 2 * x, -x, attn_bias=x[0, 0, :, 0]), (3, 1, 3, 2)),
        (lambda x: ops.linear_cross_entropy(x, x.T, np.arange(3)), (3, 2)),
    ],
    ids=["conv1d", "attention", "linear_cross_entropy"],
)
def test_blocks_can_be_mapped_checkpointed_and_differentiated_twice(function, shape):
    mapped = jax.vmap(functools.partial(value_and_gradients, jax.checkpoint(function)))
    with bj.backend(IN_BLOCKS):
        testing.check_gradients(mapped, normal(2, *shape))


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
@pytest.mark.parametrize("algorithm", ["winograd_f2", "winograd_f4", "im2col", "depthwise"])
def test_a_convolution_algorithm_on_generated_windows(algorithm, seed):
    rng = np.random.default_rng(seed)
    options = {"padding": rng.integers(0, 3, (2, 2)).tolist()}
    weight_shape = (4, 3, 3, 3)
    if not algorithm.startswith("winograd"):
        options |= {name: rng.integers(1, 4, 2).tolist() for name in ("stride", "dilation")}
        weight_shape = (*((3, 1) if algorithm == "depthwise" else (4, 3)), *rng.integers(1, 4, 2))
    # The transpose takes each gradient's kernel alone, and the convolution takes both at once.
    op = ops.conv_transpose2d if seed % 2 else ops.conv2d
    conv = functools.partial(op, groups=3 // weight_shape[1], **options)
    channels = weight_shape[0] if seed % 2 else 3
    inputs = normal(3, channels, *rng.integers(7, 11, 2)), normal(*weight_shape)
    backend = forcing(algorithm)
    chosen = choices(conv, *inputs, backend=backend.inner)
    assert {x for kernel, x in chosen.items() if "conv" in kernel} - {"plain"} == {algorithm}
    with bj.backend(backend):
        testing.check_gradients(functools.partial(value_and_gradients, conv), *inputs)


@pytest.mark.parametrize("config", [nn.LstmConfig, nn.GruConfig])
def test_a_recurrent_rule_and_its_own_gradient(config, key):
    layer = drawn(lambda: config(2, 2, True, reverse=True).init(key), np.float64)

    def run(layer, x):
        output, backward = jax.vjp(lambda layer, x: layer(x, lengths=np.array([3, 1])), layer, x)
        return output, backward(output)

    testing.check_gradients(run, layer, normal(2, 3, 2))


def assert_close_to_the_reference(function, *inputs):
    run = jax.jit(functools.partial(value_and_gradients, function))
    with bj.backend("reference"):
        expected = jax.tree.leaves(run(*inputs))
    assert_close_by_norm(jax.tree.leaves(run(*inputs)), expected)


def largest_array(function, *inputs):
    """The most values in any array of the function and its gradients, on a CPU."""

    def sizes(jaxpr):
        for step in jaxpr.eqns:
            yield from (x.aval.size for x in step.outvars)
            platforms = step.params.get("branches_platforms")
            inner = list(jaxprs_in_params(step.params))
            for each in [inner[platforms.index(("cpu",))]] if platforms else inner:
                yield from sizes(each)

    return max(sizes(jax.make_jaxpr(functools.partial(value_and_gradients, function))(*inputs)))


@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride", "kernel", "algorithm"),
    [
        ((7, 40, 45, 43), (48, 40, 3, 3), 1, "conv_grads", "winograd_f4"),
        ((13, 16, 33, 33), (16, 16, 3, 3), 2, "conv_grads", "im2col"),
        ((7, 1, 160, 160), (16, 1, 3, 3), 1, "conv_grads", "im2col"),
        ((12, 16, 32, 32), (24, 16, 3, 3), 1, "conv_weight_grad", "im2col"),
        ((5, 48, 31, 31), (48, 1, 3, 3), 2, "conv_weight_grad", "depthwise"),
    ],
)
def test_float32_convolutions_keep_their_digits(shape, weight_shape, stride, kernel, algorithm):
    x, weight, groups = normal(*shape), normal(*weight_shape), shape[1] // weight_shape[1]
    conv = functools.partial(ops.conv2d, stride=stride, padding=1, groups=groups)
    assert choices(conv, x, weight)[kernel] == algorithm
    assert_close_to_the_reference(conv, x, weight)


@pytest.mark.parametrize(
    ("outputs", "inputs", "size", "pad"), [(16, 16, 3, 1), (16, 16, 3, 0), (48, 24, 5, 2)]
)
def test_convolutions_that_patches_slow_down_are_left_to_xla(outputs, inputs, size, pad):
    arrays = normal(4, inputs, 61, 61), normal(outputs, inputs, size, size)
    assert {*choices(functools.partial(ops.conv2d, padding=pad), *arrays).values()} == {
        "plain",
        "xla",
    }


@pytest.mark.slow
def test_long_attention_keeps_its_digits_and_its_dropout_mask(key):
    padded = np.arange(613) >= np.array([613, 400, 0])[:, None, None, None]

    def attend(query, key_, value, bias):
        options = {"is_causal": True, "dropout": 0.2, "dropout_key": key}
        return ops.attention(query, key_, value, padded, bias, **options)

    shapes = [(3, 4, 601, 8), (3, 2, 613, 8), (3, 2, 613, 8), (4, 1, 613)]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert choices(attend, *inputs)["attention_bwd"] == "query_blocks"
    assert_close_to_the_reference(attend, *inputs)
    assert largest_array(attend, *inputs) < 3 * 4 * 601 * 613 / 4


def test_a_row_of_nan_stays_in_its_image():
    x = normal(2, 40, 24, 24)
    x[0] = np.nan
    y, (dx, _) = compiled(lambda *x: value_and_gradients(ops.conv2d, *x))(x, normal(40, 40, 3, 3))
    assert np.isfinite(y[1]).all()
    assert np.isfinite(dx).all()
