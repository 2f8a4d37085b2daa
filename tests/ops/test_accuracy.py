"""Results that float32 can hold, but that a careless formula loses: tails, offsets and NaN."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import burnjax as bj
from burnjax import extend, nn, ops
from burnjax.testing.assertions import compiled, value_and_gradients
from tests.helpers import BACKENDS, assert_trees_close, normal
from tests.ops.xla.helpers import forcing


def tanh_gate(x):
    return special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


# Each op, its formula in float64, and the far end of its tail.
TAILS = {
    "gelu": (ops.gelu, lambda x: x * stats.norm.cdf(x), -12),
    "gelu_approximate": (ops.gelu_approximate, lambda x: x * tanh_gate(x), -9),
    "sigmoid": (ops.sigmoid, special.expit, -80),
    "silu": (ops.silu, lambda x: x * special.expit(x), -80),
    "mish": (ops.mish, lambda x: x * np.tanh(np.log1p(np.exp(x))), -80),
    "softplus": (ops.softplus, lambda x: np.log1p(np.exp(x)), -80),
    "log_sigmoid": (ops.log_sigmoid, special.log_expit, 80),
    "softsign": (nn.Softsign(), lambda x: x / (1 + abs(x)), 3000),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_gelu_keeps_its_digits_below_zero(backend):
    with bj.backend(backend):
        assert_allclose(ops.gelu(-5.25), -3.99260e-7, rtol=1e-5)


def test_gelu_is_within_a_few_roundings_everywhere():
    x = np.float32([*np.linspace(-3, 8, 20_001), 0, 50, 3e38, -50, -3e38])
    y, dx = compiled(jax.vmap(jax.value_and_grad(ops.gelu)))(x)
    x = x.astype(np.float64)
    assert_allclose(y, x * stats.norm.cdf(x), rtol=1e-6)
    assert_allclose(dx, stats.norm.cdf(x) + x * stats.norm.pdf(x), rtol=0, atol=3e-7)


@pytest.mark.parametrize("name", TAILS)
def test_an_activation_and_its_gradient_keep_their_digits_in_the_tail(name):
    op, formula, end = TAILS[name]
    x = np.linspace(np.sign(end) * 2, end, 200, dtype=np.float32)
    y, dx = compiled(jax.vmap(jax.value_and_grad(op)))(x)
    x = x.astype(np.float64)
    assert_allclose(y, formula(x), rtol=2e-5)
    assert_allclose(dx, (formula(x + 1e-4) - formula(x - 1e-4)) / 2e-4, rtol=3e-5)


@pytest.mark.parametrize(
    ("norm", "axes"),
    [
        (lambda x, gamma: ops.batch_norm(x, gamma, jnp.zeros(2))[0], (0, 2, 3)),
        (lambda x, gamma: ops.group_norm(x, 2, gamma), (2, 3)),
        (lambda x, gamma: ops.group_norm(x, 1, gamma), (1, 2, 3)),
        (lambda x, gamma: ops.layer_norm(x.reshape(-1, 2), gamma).reshape(x.shape), None),
    ],
    ids=["batch", "instance", "group", "layer"],
)
def test_gammas_gradient_survives_large_means_of_the_input_and_the_cotangent(norm, axes):
    x, dy = normal(8, 2, 128, 128) + np.float32(1000), normal(8, 2, 128, 128, seed=1) + 1
    found = compiled(jax.grad(lambda gamma, x: (norm(x, gamma) * dy).sum()))(jnp.ones(2), x)
    x = x.astype(np.float64)
    if axes is None:
        x, dy, axes = x.reshape(-1, 2), dy.reshape(-1, 2), 1
    x_hat = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    assert_allclose(found, (x_hat * dy).swapaxes(0, 1).reshape(2, -1).sum(1), atol=0.2)


def hiding(kind):
    """Options under which no query sees the last two of five keys."""
    hidden = np.arange(5) >= 3
    by_query = np.tile(hidden, (2, 4, 5, 1))
    by_query[:, ::2, :, 0] = True  # The other head of each pair still sees this key.
    return {
        "padding": {"mask": hidden, "softcap": 2.0, "quiet_softmax": True},
        "bias": {"attn_bias": np.where(hidden, -np.inf, 0).astype(np.float32)},
        "by_head": {"mask": by_query},
        "causal": {"mask": hidden & np.tri(5, dtype=bool), "is_causal": True},
    }[kind]


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        *(("xla", kind) for kind in ("padding", "bias", "by_head", "causal")),
        pytest.param(forcing("query_blocks"), "causal", id="query_blocks"),
        ("reference", "padding"),
        ("ndarray", "bias"),
    ],
)
def test_a_key_that_no_query_sees_may_hold_anything(backend, kind):
    options, query = hiding(kind), normal(2, 4, 5, 3)
    clean = normal(2, 2, 2, 5, 3, seed=1)
    spoilt = clean.copy()
    spoilt[..., 3, :], spoilt[..., 4, :] = np.nan, np.inf
    run = compiled(
        functools.partial(value_and_gradients, functools.partial(ops.attention, **options))
    )
    with bj.backend(backend):
        found, expected = run(query, *spoilt), run(query, *clean)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert_trees_close(found, expected, 0)
    assert np.asarray(found[1][2])[:, :, 0].all()  # A key that some query sees keeps its gradient.


@pytest.mark.parametrize(
    "algorithm",
    ["winograd_native", pytest.param("winograd_f2", marks=pytest.mark.slow), "winograd_f4"],
)
def test_an_outlier_spoils_nothing_outside_its_windows(request, cpus, algorithm):
    backend = forcing(algorithm)
    if algorithm == "winograd_native":
        request.getfixturevalue("native")
        backend = bj.Autodiff(extend.XlaBackend(force=algorithm))
    weight = normal(10, 9, 3, 3, seed=1) / 9

    def results(x, dy):
        y, backward = jax.vjp(functools.partial(ops.conv2d, padding=1), x, weight)
        return y, *backward(dy)

    def assert_right(x, dy):
        with jax.default_device(cpus[0]), bj.backend(backend):
            found = tuned(x, dy)
        with bj.backend("reference"):
            expected = plain(x, dy)
        for a, b in zip(found, expected, strict=True):
            assert_allclose(a, b, rtol=1e-4, atol=1e-4)
            assert not np.asarray(a)[np.asarray(b) == 0].any()
        return found, expected

    tuned, plain = compiled(results), compiled(results)
    inputs, cotangents = normal(2, 9, 13, 10), normal(2, 10, 13, 10, seed=2)
    (y, *_), (direct, *_) = assert_right(inputs, cotangents)
    assert (np.asarray(y) != np.asarray(direct)).any()
    for value, (row, column) in itertools.product(
        [-9999, 1e9, 9.97e36, np.nan], [(0, 0), (5, 6), (7, 3), (12, 9), (12, 8)]
    ):
        # A loss leaves out the outputs that a fill value reaches.
        x, dy = inputs.copy(), cotangents.copy()
        x[1, 2, row, column] = value
        dy[1, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
        if row % 12 or value == value:  # Whether NaN times the padding counts is left open.
            assert_right(x, dy)
            dy[1, 2, row, column] = value
            assert_right(np.maximum(inputs, 0), dy)
    x = np.zeros_like(inputs)
    x[0, 0, 5, 5] = 1e9
    assert_right(x, 0 * cotangents)
