"""The package's own suite, on the default backend.

The reference backend runs each op's own formula, so it is an oracle for the backward rules and the
tuned algorithms alone. The formulas' values are checked in test_{numpy,torch}_parity.py.
"""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings
from jax.extend.core import Var

from burnjax import ops, testing
from burnjax.testing.assertions import assert_close, compiled
from burnjax.testing.cases import CASES
from burnjax.testing.properties import for_calls

EXAMPLES = settings().max_examples // 3
RULES = [op for op, case in CASES.items() if case.has_slope]


@pytest.mark.slow
class TestXla(testing.test_all("xla", examples=EXAMPLES, second_order=True)):
    test_integers_and_bools = None  # They have neither rules nor tuned algorithms.

    @pytest.mark.parametrize("op", RULES)
    def test_matches_the_reference(self, op):
        super().test_matches_the_reference(op)


def test_every_op_has_a_case():
    assert set(ops.__all__) - set(CASES) == {"device", "to_device"}  # Those have their own test.


def left_to_jax(jaxpr, varies):
    """Yield the steps that make floats from the varying inputs outside a hand-written rule."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    varying = {x for x, does in zip(jaxpr.invars, varies, strict=True) if does}
    for step in jaxpr.eqns:
        reads = [isinstance(x, Var) and x in varying for x in step.invars]
        floats = [x for x in step.outvars if jnp.issubdtype(x.aval.dtype, jnp.floating)]
        if not any(reads) or not floats or step.primitive.name == "stop_gradient":
            continue
        varying.update(floats)
        if step.primitive.name == "jit":
            yield from left_to_jax(step.params["jaxpr"], reads)
        elif step.primitive.name != "custom_vjp_call":
            yield step.primitive.name


def steps_left_to_jax(function, *inputs):
    return set(left_to_jax(jax.make_jaxpr(function)(*inputs), [True] * len(inputs)))


@pytest.mark.parametrize("op", RULES)
def test_the_whole_gradient_is_hand_written(op):
    def check(call):
        assert steps_left_to_jax(call.function, *call.inputs) == set()

    for_calls(op, check, 2)


def test_a_gradient_that_is_only_partly_hand_written_would_be_noticed():
    assert steps_left_to_jax(lambda x: jnp.tanh(ops.reshape(x, [1])), 1.0) == {"tanh"}


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in RULES if op != "cast"])
def test_bfloat16_gives_the_values_of_float32_but_for_rounding(op):
    def check(call):
        def both(*inputs):
            return call.function(*inputs), call.function(*(x.astype("float32") for x in inputs))

        actual, expected = compiled(both)(*call.inputs)
        actual = jax.tree.map(lambda x, like: x.astype(like.dtype), actual, expected)
        assert_close("The output", actual, expected, "float32", tolerance=2**-6)  # Two ulps.

    for_calls(op, check, 3, ["bfloat16"])
