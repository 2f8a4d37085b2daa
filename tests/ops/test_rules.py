"""The package's own suite, on the default backend."""

import jax
import pytest
from hypothesis import settings

from burnjax import ops, testing
from burnjax.testing.cases import CASES
from burnjax.testing.properties import for_calls

TestXla = testing.test_all("xla", examples=settings().max_examples // 3, second_order=True)


def test_every_op_has_a_case():
    assert set(ops.__all__) - set(CASES) == {"device", "to_device"}  # Those have their own test.


@pytest.mark.parametrize("op", [op for op, case in CASES.items() if case.has_slope])
def test_the_gradient_is_hand_written(op):
    def check(call):
        assert "custom_vjp" in str(jax.make_jaxpr(call.function)(*call.inputs))

    for_calls(op, check, 1)
