"""The CPU algorithms give the reference's results.

First on the suite's small calls, with the thresholds lowered so that those reach them. Then at
sizes that reach them unaided.
"""

import functools

import jax
import numpy as np
import pytest
from hypothesis import settings

import burnjax as bj
from burnjax import nn, ops, testing
from burnjax.ops.backends.xla import dispatch
from burnjax.ops.backends.xla.backend import Xla
from burnjax.ops.backends.xla.cpu import (
    attention,
    cross_entropy,
    depthwise,
    im2col,
    tiling,
    winograd,
)
from burnjax.ops.base.windows import Window
from burnjax.ops.nn import linear_cross_entropy
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.helpers import drawn, normal

EXAMPLES = settings().max_examples // 3


@pytest.fixture
def tiny_blocks(monkeypatch):
    loop = tiling._loop
    monkeypatch.setattr(tiling, "_loop", lambda *args: loop(*args[:-1], max_rows=2))
    monkeypatch.setattr(im2col, "pays", lambda *_: True)
    monkeypatch.setattr(dispatch, "_is_strided", lambda _: True)
    monkeypatch.setattr(attention, "suits", lambda inputs: tiling.is_static_f32_or_f64(*inputs[:3]))
    for name in ("BLOCK_BYTES", "_QUERIES_PER_BLOCK", "_MIN_QUERIES_PER_STAGE"):
        monkeypatch.setattr(attention, name, 2)
    monkeypatch.setattr(
        linear_cross_entropy, "_block_size", lambda rows, classes, _: min(classes, 2)
    )
    with bj.backend(bj.Autodiff(Xla())):  # A new backend has compiled nothing yet.
        yield


@pytest.mark.parametrize("op", ["conv2d", "conv_transpose1d", "attention", "linear_cross_entropy"])
@pytest.mark.parametrize("check", ["matches_the_reference", "matches_finite_differences"])
def test_blocks_pass_the_op_suite(tiny_blocks, op, check):
    getattr(testing.test_all("xla", examples=EXAMPLES)(), f"test_{check}")(op)


@pytest.fixture
def early(tiny_blocks, monkeypatch):
    monkeypatch.setattr(cross_entropy, "suits", lambda head: tiling.is_static_f32_or_f64(*head[:2]))


@pytest.mark.parametrize("check", ["matches_the_reference", "matches_finite_differences"])
def test_early_gradients_pass_the_op_suite(early, check):
    getattr(testing.test_all("xla", examples=EXAMPLES)(), f"test_{check}")("linear_cross_entropy")


@pytest.mark.parametrize(
    "cotangent", [[2, 2, 5, 2, 2], [2, 2, 2, 2, 2.001], [1, 0, 0, 0, 0], [0] * 5]
)
def test_early_gradients_hold_whether_or_not_the_guess_does(early, cotangent):
    def gradients(cotangent, *operands):
        def losses(x, weight, bias):
            targets = np.array([0, 2, 9, 2, 1])
            options = None, 0.0, (9,), "none", True
            return linear_cross_entropy.blocked_loss(x, weight, targets, bias, *options)[0]

        return jax.vjp(losses, *operands)[1](cotangent)

    inputs = np.float32(cotangent), normal(5, 2), normal(2, 3), normal(3)
    testing.check_gradients(gradients, *inputs)


def test_a_long_loss_keeps_its_digits():
    targets = np.arange(1031) * 7 % 2053

    def loss(x, weight, bias):
        return ops.linear_cross_entropy(x, weight, targets, bias, smoothing=0.1, pad_tokens=[7])

    program = assert_close_to_the_reference(loss, normal(1031, 8), normal(8, 2053), normal(2053))
    assert "207x2053" in program
    assert "1031x2053" not in program


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.conv1d(x, x[:, :, :2]), (3, 2, 4)),
        (lambda x: ops.attention(x, 2 * x, -x, attn_bias=x[0, 0, :, 0]), (3, 1, 3, 2)),
        (lambda x: ops.linear_cross_entropy(x, x.T, np.arange(3)), (3, 2)),
    ],
    ids=["conv1d", "attention", "linear_cross_entropy"],
)
def test_blocks_can_be_mapped_checkpointed_and_differentiated_twice(tiny_blocks, function, shape):
    mapped = jax.vmap(functools.partial(value_and_gradients, jax.checkpoint(function)))
    testing.check_gradients(mapped, normal(2, *shape))


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
@pytest.mark.parametrize(
    "algorithm", [2, 4, im2col, depthwise], ids=["F2", "F4", "im2col", "depth"]
)
def test_a_convolution_algorithm_on_generated_windows(tiny_blocks, monkeypatch, algorithm, seed):
    rng = np.random.default_rng(seed)
    options = {"padding": rng.integers(0, 3, (2, 2)).tolist()}
    weight_shape = (4, 3, 3, 3)
    if isinstance(algorithm, int):
        monkeypatch.setattr(winograd, "_POINTS", {algorithm: winograd._POINTS[algorithm]})
        algorithm = winograd
    else:
        options |= {name: rng.integers(1, 4, 2).tolist() for name in ("stride", "dilation")}
        weight_shape = (*((3, 1) if algorithm is depthwise else (4, 3)), *rng.integers(1, 4, 2))
    monkeypatch.setattr(dispatch, "forward", lambda *_: algorithm.conv)
    monkeypatch.setattr(dispatch, "backward", lambda *_: algorithm.grads)
    conv = functools.partial(ops.conv2d, groups=3 // weight_shape[1], **options)
    inputs = normal(3, 3, *rng.integers(7, 11, 2)), normal(*weight_shape)
    testing.check_gradients(functools.partial(value_and_gradients, conv), *inputs)


def test_the_lstm_rule_and_its_own_gradient(key):
    layer = drawn(lambda: nn.LstmConfig(2, 2, True, reverse=True).init(key), np.float64)

    def run(layer, x):
        output, backward = jax.vjp(lambda layer, x: layer(x, lengths=np.array([3, 1])), layer, x)
        return output, backward(output)

    testing.check_gradients(run, layer, normal(2, 3, 2))


def assert_close_to_the_reference(function, *inputs):
    """Returns the program, so that the caller can see which path it took."""
    run = jax.jit(functools.partial(value_and_gradients, function))
    with bj.backend("reference"):
        expected = jax.tree.leaves(run(*inputs))
    for ours, theirs in zip(jax.tree.leaves(run(*inputs)), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)
    return run.trace(*inputs).lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride", "backward"),
    [
        ((7, 40, 45, 43), (48, 40, 3, 3), 1, winograd.grads),
        ((13, 16, 33, 33), (16, 16, 3, 3), 2, im2col.grads),
        ((7, 1, 160, 160), (16, 1, 3, 3), 1, im2col.grads),
        ((12, 16, 32, 32), (24, 16, 3, 3), 1, dispatch._weight_by_patches),
        ((5, 48, 31, 31), (48, 1, 3, 3), 2, depthwise.grads),
    ],
)
def test_float32_convolutions_keep_their_digits(shape, weight_shape, stride, backward):
    x, weight, groups = normal(*shape), normal(*weight_shape), shape[1] // weight_shape[1]
    windows = (Window(3, stride, before=1, after=1),) * 2
    assert dispatch.backward(np.moveaxis(x, 1, -1), weight, windows, groups) is backward
    conv = functools.partial(ops.conv2d, stride=stride, padding=1, groups=groups)
    assert "while" in assert_close_to_the_reference(conv, x, weight)


@pytest.mark.parametrize(
    ("outputs", "inputs", "size", "pad"), [(16, 16, 3, 1), (16, 16, 3, 0), (48, 24, 5, 2)]
)
def test_convolutions_that_patches_slow_down_are_left_to_xla(outputs, inputs, size, pad):
    windows = (Window(size, 1, before=pad, after=pad),) * 2
    arguments = normal(4, 61, 61, inputs), normal(outputs, inputs, size, size), windows, 1
    assert dispatch.forward(*arguments) is None
    assert dispatch.backward(*arguments) is None


def test_long_attention_keeps_its_digits_and_its_dropout_mask(key):
    padded = np.arange(613) >= np.array([613, 400, 0])[:, None, None, None]

    def attend(query, key_, value, bias):
        options = {"is_causal": True, "dropout": 0.2, "dropout_key": key}
        return ops.attention(query, key_, value, padded, bias, **options)

    shapes = [(3, 4, 601, 8), (3, 2, 613, 8), (3, 2, 613, 8), (4, 1, 613)]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert "3x4x601x613" not in assert_close_to_the_reference(attend, *inputs)


def test_a_row_of_nan_stays_in_its_image():
    x = normal(2, 40, 24, 24)
    x[0] = np.nan
    y, (dx, _) = compiled(lambda *x: value_and_gradients(ops.conv2d, *x))(x, normal(40, 40, 3, 3))
    assert np.isfinite(y[1]).all()
    assert np.isfinite(dx).all()
