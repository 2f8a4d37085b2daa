"""The checks must fail on what is wrong, and say where."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import burnjax as bj
from burnjax import ops, testing
from tests.helpers import normal


def square_with(rule):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, dy: (rule(x, dy),))
    return square


one_wrong = square_with(lambda x, dy: (2 * x * dy).at[17, 3].multiply(1.01))


def test_finite_differences_find_one_wrong_value_among_many():
    with pytest.raises(AssertionError, match=r"args\[0\]\['w'\] is .* at \[17, 3\], but finite"):
        testing.check_gradients(lambda tree: one_wrong(tree["w"]), {"w": normal(20, 10)})


def test_a_reference_says_how_many_values_differ():
    with pytest.raises(AssertionError, match=r"at \[17, 3\], but the reference.* 1 of 200"):
        testing.check_gradients(one_wrong, normal(20, 10), reference=jnp.square)


@pytest.mark.parametrize(
    "rule", [lambda x, dy: 2 * x, lambda x, dy: x * jnp.nan, lambda x, dy: 2 * x * dy.mean()]
)
def test_a_rule_that_misuses_its_cotangent_fails(rule):
    with pytest.raises(AssertionError, match="The gradient"):
        testing.check_gradients(square_with(rule), normal(3))


def test_other_arguments_are_passed_as_they_are():
    calls = []
    testing.check_gradients(lambda x, *rest: calls.append(rest) or x**3, normal(3), "mode", 2.0)
    assert set(calls) == {("mode", 2.0)}


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (jnp.square, np.arange(3), "no float array"),
        (jnp.argmax, normal(3), "expected float64"),
        (lambda x: x.astype("float32"), normal(3), "expected float64"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(function, x, message):
    with pytest.raises(ValueError, match=message):
        testing.check_gradients(function, x)


def test_the_suite_catches_a_faulty_kernel():
    class Sloppy(bj.Backend):
        def matmul(self, x, y):
            return ops.cast(x @ y, "bfloat16").astype(x.dtype)

    suite = testing.test_all(bj.Autodiff(Sloppy()))()
    with bj.backend(suite.backend), pytest.raises(AssertionError, match="but the reference gives"):
        suite.test_matches_the_reference("linear")
