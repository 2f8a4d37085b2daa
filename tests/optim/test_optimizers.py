"""Each optimizer against its formula, written out in NumPy for one array."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import burnjax as bj
from burnjax import optim
from burnjax.optim.norm import global_norm
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_equal, make_block, normal


def penalty(config):
    return config.weight_decay.penalty if config.weight_decay else 0


def velocity(momentum, g, s, t):
    s["v"] = g if t == 1 else momentum.momentum * s["v"] + (1 - momentum.dampening) * g
    return g + momentum.momentum * s["v"] if momentum.nesterov else s["v"]


def averaged(s, name, value, beta, t):
    s[name] = beta * s[name] + (1 - beta) * value
    return s[name] / (1 - beta**t)


def sgd(c, p, g, s, t, lr):
    g = g + penalty(c) * p
    return p - lr * (velocity(c.momentum, g, s, t) if c.momentum else g)


def adam_direction(c, g, s, t):
    m, v = averaged(s, "m", g, c.beta_1, t), averaged(s, "v", g**2, c.beta_2, t)
    if c.amsgrad:
        s["top"] = np.maximum(s["top"], s["v"])
        v = s["top"] / (1 - c.beta_2**t)
    return m / (np.sqrt(v) + c.epsilon)


def adam(c, p, g, s, t, lr):
    return p - lr * adam_direction(c, g + penalty(c) * p, s, t)


def adamw(c, p, g, s, t, lr):
    direction = adam_direction(c, g, s, t)
    decays = (p >= 0) == (s["m"] >= 0) if c.cautious_weight_decay else 1
    return p * (1 - lr * c.weight_decay * decays) - lr * direction


def adagrad(c, p, g, s, t, lr):
    g = g + penalty(c) * p
    s["sum"] = s["sum"] + g**2
    return p - lr / (1 + (t - 1) * c.lr_decay) * g / (np.sqrt(s["sum"]) + c.epsilon)


def rmsprop(c, p, g, s, t, lr):
    g = g + penalty(c) * p
    averaged(s, "mean", g, c.alpha, t)
    averaged(s, "square", g**2, c.alpha, t)
    spread = s["square"] - c.centered * s["mean"] ** 2
    s["b"] = c.momentum * s["b"] + g / (np.sqrt(spread) + c.epsilon)
    return p - lr * s["b"]


def adan(c, p, g, s, t, lr):
    change, s["last"] = 0 if t == 1 else g - s["last"], g
    m, d = averaged(s, "m", g, c.beta_1, t), averaged(s, "d", change, c.beta_2, t)
    n = averaged(s, "n", (g + c.beta_2 * change) ** 2, c.beta_3, t)
    u = (m + c.beta_2 * d) / (np.sqrt(n) + c.epsilon)
    if c.no_prox:
        return p * (1 - lr * c.weight_decay) - lr * u
    return (p - lr * u) / (1 + lr * c.weight_decay)


def muon(c, p, g, s, t, lr):
    # Newton-Schulz applies an odd polynomial to each singular value.
    x = velocity(c.momentum, g, s, t).reshape(len(g), -1)
    left, values, right = np.linalg.svd(x / max(np.linalg.norm(x), c.epsilon), full_matrices=False)
    for _ in range(c.ns_steps):
        values = values * np.polyval(c.ns_coefficients[::-1], values**2)
    rows, columns = x.shape
    k = max(1, rows / columns) ** 0.5 if c.adjust_lr_fn == "original" else 0.2 * max(x.shape) ** 0.5
    return p * (1 - lr * penalty(c)) - lr * k * (left * values @ right).reshape(p.shape)


def clipped(clipping, grads):
    if isinstance(clipping, optim.ClipByValue):
        return [g.clip(-clipping.threshold, clipping.threshold) for g in grads]
    norms = [np.linalg.norm(g) for g in grads]
    if isinstance(clipping, optim.ClipByGlobalNorm):
        norms = [np.linalg.norm(norms)] * len(grads)
    return [g * min(1, clipping.threshold / norm) for g, norm in zip(grads, norms, strict=True)]


CASES = [
    (sgd, optim.SgdConfig()),
    (sgd, optim.SgdConfig(momentum=0.8, gradient_clipping=optim.ClipByValue(0.1))),
    (sgd, optim.SgdConfig(momentum=optim.MomentumConfig(), weight_decay=0.1)),
    (sgd, optim.SgdConfig(momentum=optim.MomentumConfig(nesterov=True))),
    (adam, optim.AdamConfig()),
    (adam, optim.AdamConfig(beta_2=0.7, amsgrad=True, weight_decay=optim.WeightDecayConfig(0.1))),
    (adam, optim.AdamConfig(weight_decay=0.1, grad_clipping=optim.ClipByNorm(0.5))),
    (adamw, optim.AdamWConfig(grad_clipping=optim.ClipByGlobalNorm(0.5))),
    (adamw, optim.AdamWConfig(beta_2=0.7, amsgrad=True, weight_decay=0.1)),
    (adamw, optim.AdamWConfig(weight_decay=0.1, cautious_weight_decay=True)),
    (adagrad, optim.AdaGradConfig()),
    (
        adagrad,
        optim.AdaGradConfig(lr_decay=0.1, weight_decay=0.1, grad_clipping=optim.ClipByNorm(1)),
    ),
    (rmsprop, optim.RmsPropConfig(grad_clipping=optim.ClipByValue(0.2))),
    (rmsprop, optim.RmsPropConfig(alpha=0.8, momentum=0, centered=True, weight_decay=0.1)),
    (adan, optim.AdanConfig(weight_decay=0.1)),
    (adan, optim.AdanConfig(weight_decay=0.1, no_prox=True, grad_clipping=optim.ClipByNorm(1))),
    (muon, optim.MuonConfig()),
    (muon, optim.MuonConfig(momentum=0.5, adjust_lr_fn="match_rms_adamw", weight_decay=0.1)),
]


def stepper(optimizer):
    @compiled
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize(("formula", "config"), CASES, ids=[case[0].__name__ for case in CASES])
def test_an_optimizer_follows_its_formula_for_20_steps(formula, config, x64):
    assert type(config).from_json(config.to_json()) == config
    optimizer = config.init(lambda step: 0.1 / (1 + step.astype(float)))
    rng, step = np.random.default_rng(0), stepper(optimizer)
    params = expected = [rng.standard_normal(shape) for shape in [(4, 2), (2, 3), (2, 2, 3)]]
    state, memories = optimizer.init(params), [collections.defaultdict(float) for _ in params]
    clipping = dict(config).get("grad_clipping") or dict(config).get("gradient_clipping")
    for t in range(1, 21):
        grads = [rng.standard_normal(p.shape) * 10 ** rng.uniform(-3, 0) for p in expected]
        params, state = step(params, state, grads)
        grads = clipped(clipping, grads) if clipping else grads
        triples = zip(expected, grads, memories, strict=True)
        expected = [formula(config, *triple, t, 0.1 / t) for triple in triples]
        for ours, theirs in zip(params, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-9)


def test_centered_rmsprop_survives_a_steady_gradient():
    optimizer, grads = optim.RmsPropConfig(alpha=0.5, centered=True).init(1e-6), normal(64)
    step, carry = stepper(optimizer), (grads, optimizer.init(grads))
    for _ in range(60):
        carry = step(*carry, grads)
    assert np.isfinite(carry[0]).all()


def test_16_bit_weights_get_32_bit_moments_and_norms():
    params = jnp.zeros(4, "float16")
    optimizer = optim.AdamConfig().init(0.5)
    new, _ = stepper(optimizer)(params, optimizer.init(params), params + 60000)
    assert (new.dtype, new.tolist()) == ("float16", [-0.5] * 4)
    assert optim.ClipByGlobalNorm(1).init().update(params + 1000, ())[0].tolist() == [0.5] * 4


@pytest.mark.parametrize("clipping", [optim.ClipByNorm, optim.ClipByGlobalNorm])
def test_clipping_keeps_the_direction_of_a_gradient_whose_squares_leave_float32(clipping):
    for threshold, sizes in ((1, [1, 1e19, 8e37]), (1e-30, [1e-25, 1e-12, 1])):
        update = compiled(clipping(threshold).init().update)
        for size in sizes:
            found, _ = update(np.float32([3 * size, -4 * size]), ())
            assert_allclose(found, [0.6 * threshold, -0.8 * threshold], rtol=1e-6)
        for small in (np.zeros(2, np.float32), np.float32([3e-32, -4e-32])):
            assert_trees_equal(np.asarray(update(small, ())[0]), small)


def test_a_global_norm_is_right_at_any_size_and_says_which_array_is_not_finite():
    @compiled
    def measure(a, b):
        norm = global_norm({"b": np.float32(1) * b, "a": np.float32(1) * a})
        return norm.value, norm.is_finite

    for size in 10.0 ** np.arange(-36, 38):
        norm, is_finite = measure(3 * size, 4 * size)
        assert_allclose(norm, 5 * size, rtol=1e-6)
        assert is_finite == {"a": True, "b": True}
    for spoilt in (np.nan, np.inf):
        norm, is_finite = measure(3e30, spoilt)
        np.testing.assert_equal(float(norm), spoilt)
        assert is_finite == {"a": True, "b": False}


def test_muons_step_does_not_depend_on_the_size_of_the_gradient():
    optimizer, grad = optim.MuonConfig().init(1.0), normal(4, 16)
    update = compiled(lambda grad: optimizer.update(grad, optimizer.init(grad))[0])
    assert_allclose(update(np.float32(1e20) * grad), update(grad), atol=1e-4)
    assert not update(0 * grad).any()


def test_adam_goes_on_after_its_state_is_saved_and_loaded():
    def start():
        optimizer = optim.AdamConfig(epsilon=1e-8).init(0.1)
        return stepper(optimizer), ({"w": jnp.ones(())}, optimizer.init({"w": jnp.ones(())}))

    step, carry = start()
    for _ in range(2):
        carry = step(*carry, {"w": 2.0})
    saved, (step, fresh) = jax.device_get(jax.tree.leaves(carry)), start()
    params, _ = step(*jax.tree.unflatten(jax.tree.structure(fresh), saved), {"w": -1.0})
    assert_allclose(params["w"], 0.748435, rtol=1e-5)


@pytest.mark.parametrize("lr", [-1.0, float("nan"), "1", None, optim.ConstantLrSchedulerConfig(1)])
def test_a_bad_rate_is_refused(lr):
    with pytest.raises(ValueError, match="expected a number"):
        optim.AdamWConfig().init(lr)


def test_muon_refuses_vectors(key):
    with pytest.raises(ValueError, match=r"'norm.beta' of shape \(4,\).*optim.groups"):
        optim.MuonConfig().init(0.1).init(make_block(key).params())


class TestGroups:
    def test_each_id_goes_to_its_first_match_and_any_optax_optimizer_serves(self):
        params = dict.fromkeys(["a.weight", "a.bias", "head.weight", "norm.gamma"], jnp.ones(()))
        optimizer = optim.groups(
            {
                optim.NORMS_AND_BIASES: optim.SgdConfig().init(0.5),
                "head.*": optax.lion(2.0, weight_decay=0),
                "*": optim.SgdConfig(weight_decay=1).init(0.5),
            }
        )
        new, _ = stepper(optimizer)(params, optimizer.init(params), params)
        assert new == {"a.weight": 0, "a.bias": 0.5, "head.weight": -1, "norm.gamma": 0.5}

    @pytest.mark.parametrize(
        ("patterns", "message"),
        [
            (["norm", "*"], r"Did you mean 'norm.\*'"),
            (["*", "norm.*"], "put it before them"),
            (["norm.*"], "No group matches 'linear.weight'"),
        ],
    )
    def test_a_pattern_that_misses_is_explained(self, key, patterns, message):
        with pytest.raises(bj.InputError, match=message):
            optim.groups(dict.fromkeys(patterns, optax.sgd(1))).init(make_block(key).params())


def test_frozen_weights_and_statistics_keep_every_bit(key):
    start = model = make_block(key).no_grad("norm.*")
    optimizer = optim.AdamWConfig(weight_decay=0.1).init(0.01)

    @compiled
    def step(model, state):
        def loss(params):
            y, updated = model.with_params(params).apply(normal(8, 4), key=key)
            return y.sum(), updated

        grads, model = jax.grad(loss, has_aux=True)(model.params())
        updates, state = optimizer.update(grads, state, model.params())
        return model.with_params(optax.apply_updates(model.params(), updates)), state

    state = optimizer.init(model.params())
    for _ in range(100):
        model, state = step(model, state)
    assert_trees_equal(model.norm, start.norm)
    assert (model.linear.weight.value != start.linear.weight.value).all()
