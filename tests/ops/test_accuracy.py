"""Results that float32 can hold, but that a careless formula loses: tails, offsets and NaN."""

import functools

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
from tests.ops.xla.helpers import choices, forcing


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


def test_forbidding_winograd_keeps_an_outliers_error_within_its_windows():
    x, weight = normal(8, 64, 32, 32), normal(64, 64, 3, 3, seed=1) / 24
    spoilt = x.copy()
    spoilt[0, :, 9, 9] = -9999

    def change_elsewhere():
        conv = compiled(lambda x: ops.conv2d(x, weight, padding=1))
        change = np.abs(np.asarray(conv(spoilt)) - np.asarray(conv(x)))
        change[0, :, 8:11, 8:11] = 0
        return change.max()

    assert choices(ops.conv2d, x, weight)["conv"] == "winograd_f4"
    with jax.default_device(jax.devices("cpu")[0]):
        assert 0 < change_elsewhere() < 1e-5 * 9999
        with bj.backend(bj.Autodiff(extend.XlaBackend(forbid="winograd*"))):
            assert change_elsewhere() == 0
