import jax
import jax.numpy as jnp
import pytest

from burnjax import metrics


def test_accuracy_ignores_batching_and_padding():
    accuracy = metrics.Accuracy(pad_token=0)
    sums = accuracy.zeros()
    for predicted, targets in (([1, 2, 2], [1, 0, 0]), ([1, 1, 2], [2, 2, 2]), ([1, 1], [1, 1])):
        rows = jnp.array([True, False] if len(targets) == 2 else [True] * 3)
        sums += accuracy.measure(jax.nn.one_hot(jnp.array(predicted), 3), jnp.array(targets), rows)
    assert accuracy.value(sums) == 0.6


def test_nan_scores_are_never_right():
    sums = metrics.Accuracy().measure(jnp.full((1, 2), jnp.nan), jnp.array([0]), jnp.array([True]))
    assert metrics.Accuracy().value(sums) == 0


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\(4, 3\) and targets of shape \(4, 1\)"):
        metrics.Accuracy().measure(jnp.ones((4, 3)), jnp.ones((4, 1), int), jnp.ones(4, bool))
