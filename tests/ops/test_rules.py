"""Each hand-written rule against JAX's gradient of the reference, and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import burnjax as bj
from burnjax import ops
from tests.helpers import assert_trees_close, normal
from tests.ops.cases import CASES

each_op = pytest.mark.parametrize("name", CASES)


def uneven_like(tree):
    """A constant cotangent would hide a wrong sign or scale in a softmax or a norm."""
    return jax.tree.map(lambda y: jnp.asarray(normal(*y.shape, seed=y.size), y.dtype), tree)


def value_and_gradients(function, inputs, backend="xla"):
    def run(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(uneven_like(y))

    with bj.backend(backend):
        return jax.jit(run)(*inputs)


def test_every_op_has_a_case():
    assert set(ops.__all__) - set(CASES) == {"device", "to_device"}  # See core/test_devices.py.


@each_op
@given(data=st.data())
def test_rule_matches_the_reference(name, data):
    function, inputs = data.draw(CASES[name])
    expected = value_and_gradients(function, inputs, "reference")
    assert_trees_close(value_and_gradients(function, inputs), expected, 3e-5)


@each_op
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_rule_matches_finite_differences(name, data):
    with jax.enable_x64(True):
        function, inputs = data.draw(CASES[name])
        _, gradients = value_and_gradients(function, inputs)
        for index, gradient in enumerate(gradients):
            direction = normal(*gradient.shape, seed=1).astype(np.float64)

            def moved(step, index=index, direction=direction):
                y = function(
                    *inputs[:index], inputs[index] + step * direction, *inputs[index + 1 :]
                )
                return sum(jax.tree.leaves(jax.tree.map(np.vdot, y, uneven_like(y))))

            slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
            np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=1e-6, atol=1e-6)


@each_op
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data())
def test_rule_composes_with_transforms(name, data):
    function, inputs = data.draw(CASES[name])

    def energy(*inputs):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(jax.checkpoint(function)(*inputs)))

    stacked = [np.stack([x, x / 2]) for x in inputs]
    second_order = [
        value_and_gradients(jax.vmap(jax.grad(energy)), stacked, backend)
        for backend in ("xla", "reference")
    ]
    assert_trees_close(*second_order, 1e-3)


@each_op
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data())
def test_rule_is_hand_written_and_keeps_dtype_and_device(name, data):
    function, inputs = data.draw(CASES[name])
    assert "custom_vjp" in str(jax.make_jaxpr(function)(*inputs))
    device = bj.device("cpu:2")
    inputs = [jax.device_put(jnp.asarray(x, "bfloat16"), device) for x in inputs]
    y, backward = jax.vjp(function, *inputs)
    gradients = backward(uneven_like(y))
    assert {x.dtype for x in (jax.tree.leaves(y)[0], *gradients)} == {jnp.dtype("bfloat16")}
    assert {ops.device(x) for x in jax.tree.leaves((y, gradients))} == {device}
