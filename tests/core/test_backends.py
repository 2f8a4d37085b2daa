import jax
import jax.numpy as jnp
import pytest

import burnjax as bj
from burnjax import ops


class Doubling(bj.Backend):
    def matmul(self, x, y):
        return 2 * (x @ y)


def product(x):
    return ops.linear(x, jnp.ones((1, 1))).sum()


def test_the_choice_is_part_of_the_jit_cache_key():
    compiled, x = jax.jit(product), jnp.ones((1, 1))
    assert compiled(x) == 1
    with bj.backend(Doubling()):
        assert compiled(x) == 2
        with bj.backend("reference"):
            assert compiled(x) == 1
    assert compiled(x) == 1


def test_a_backward_rule_uses_the_backend_of_its_forward_pass():
    with bj.backend(bj.Autodiff(Doubling())):
        _, backward = jax.vjp(product, jnp.ones((1, 1)))
    assert backward(1.0)[0] == 2


def test_the_reference_allows_forward_mode():
    with bj.backend("reference"):
        assert jax.jacfwd(ops.relu)(jnp.array([-1.0, 2.0])).tolist() == [[0, 0], [0, 1]]


def test_an_unknown_backend_names_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'reference'"):
        bj.backend("refrence")
