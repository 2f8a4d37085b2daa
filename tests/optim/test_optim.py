import jax.numpy as jnp
import numpy as np
import optax
import pytest

from burnjax import optim
from tests.helpers import normal


def test_adamw_follows_its_formula():
    optimizer = optim.AdamWConfig(weight_decay=0.1).init(0.01)
    params = jnp.asarray(normal(5))
    state, expected, m, v = optimizer.init(params), np.float64(params), 0, 0
    for t in range(1, 21):
        g = normal(5, seed=t) * 1e-4  # Small enough for epsilon to matter.
        updates, state = optimizer.update(g, state, params)
        params = optax.apply_updates(params, updates)
        m, v = 0.9 * m + 0.1 * np.float64(g), 0.999 * v + 0.001 * np.float64(g) ** 2
        step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-5)
        expected = expected * (1 - 0.01 * 0.1) - 0.01 * step
    np.testing.assert_allclose(params, expected, rtol=1e-5)


@pytest.mark.parametrize("lr", [-1.0, float("nan"), optim.CosineAnnealingLrSchedulerConfig(0.1, 3)])
def test_a_bad_rate_is_refused(lr):
    with pytest.raises(ValueError, match="expected a number"):
        optim.AdamWConfig().init(lr)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.2, 0.15, 0.05, 0, 0, 0]),
        ({"min_lr": 0.1, "warmup_steps": 1}, [0.1, 0.2, 0.175, 0.125, 0.1, 0.1]),
    ],
)
def test_cosine_stays_at_its_minimum(options, rates):
    schedule = optim.CosineAnnealingLrSchedulerConfig(0.2, 3, **options).init()
    np.testing.assert_allclose([schedule(step) for step in range(6)], rates, atol=1e-7)
