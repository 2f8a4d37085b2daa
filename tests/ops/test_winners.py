"""XLA may compute a value twice and round it differently, so a maximum may equal no input."""

import jax
import numpy as np

import burnjax as bj
from burnjax import extend, ops
from burnjax.ops.base import namespace
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, normal


def test_pooling_finds_the_winner_of_a_maximum_that_was_rounded_otherwise():
    class Rounding(extend.XlaBackend):
        def window_max(self, x, axis, window):
            return super().window_max(x, axis, window) * (1 + 2e-7)

    with bj.backend(bj.Autodiff(Rounding())):
        dx = jax.grad(lambda x: ops.max_pool2d(x, 2).sum())(np.float32([[[[1, 2], [3, 4]]]]))
    assert dx.ravel().tolist() == [0, 0, 0, 1]


def test_cummax_finds_the_winner_of_a_maximum_that_was_rounded_otherwise(monkeypatch):
    def rounded_up(self, x, axis):
        return jax.lax.cummax(x, axis) * (1 + 2e-7 if x.dtype == np.float32 else 1)

    monkeypatch.setattr(namespace.JaxNamespace, "cumulative_max", rounded_up)
    with jax.disable_jit():
        assert ops.cummax(np.float32([1, 3, 2, 4]), 0).tolist() == [1, 3, 3, 4]


def test_pooling_after_a_norm_has_the_reference_gradient():
    def loss(x, gamma, beta):
        return ops.sin(ops.max_pool2d(ops.batch_norm(x, gamma, beta)[0], 2)).sum()

    inputs = normal(130, 2, 8, 8), normal(2, seed=1), normal(2, seed=2)
    with bj.backend("reference"):
        expected = compiled(jax.grad(loss))(*inputs)
    assert_trees_close(compiled(jax.grad(loss))(*inputs), expected)
