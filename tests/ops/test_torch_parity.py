"""Every op against PyTorch, in value and gradient, over the suite's generated calls."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import settings

from burnjax.testing.assertions import compiled, uneven_like, value_and_gradients
from burnjax.testing.cases import CASES
from burnjax.testing.properties import DTYPES, for_calls

torch = pytest.importorskip("torch", reason="PyTorch is the oracle here. Install burnjax[torch].")

from tests.ops.twins import twin  # noqa: E402

# PyTorch draws other numbers. See test_values.py.
COMPARED = [op for op in CASES if op not in ("random", "random_like", "dropout")]


def in_torch(call):
    def convert(leaf):
        if not isinstance(leaf, np.ndarray):
            return leaf
        return torch.tensor(leaf, dtype=torch.long if leaf.dtype == np.int32 else None)

    inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in call.inputs]
    args, options = jax.tree.map(convert, call.arguments(*inputs))
    outputs = jax.tree.leaves(twin(call.name)(*args, **options))
    values = [y.detach().numpy() for y in outputs]
    floats = [y for y in outputs if y.is_floating_point()]
    cotangents = uneven_like([y.detach().numpy() for y in floats])
    for y, dy in zip(floats, cotangents, strict=True):
        if y.requires_grad:
            y.backward(torch.tensor(dy), retain_graph=True)
    return values, [0 if x.grad is None else x.grad.numpy() for x in inputs]


def compare(call):
    if "dropout" in call.options:
        call = dataclasses.replace(call, options=call.options | {"dropout": 0.0})
    if call.options.get("weights") is not None:  # PyTorch has no gradient for class weights.
        constant = {"weights": call.options["weights"].array}
        call = dataclasses.replace(call, options=call.options | constant)
    output, gradients = compiled(functools.partial(value_and_gradients, call.function))(
        *call.inputs
    )
    values, expected_gradients = in_torch(call)
    for ours, theirs in zip(jax.tree.leaves(output), values, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs.astype(ours.dtype), rtol=1e-9, atol=1e-9)
    # PyTorch's hardsigmoid has its slope of 1 / 6 in float32.
    tolerance = 1e-7 if call.name == "hard_sigmoid" else 1e-9
    for ours, theirs in zip(gradients, expected_gradients, strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*unit-size grids")
@pytest.mark.parametrize("op", COMPARED)
def test_op_agrees_with_pytorch(op, x64):
    case = CASES[op]
    has_many_options = case.draw.__module__.endswith("layers")
    examples = settings().max_examples // (2 if has_many_options else 6)
    for_calls(op, compare, examples, ["float64"] if "float" in case.kinds else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "kind"), [(op, kind) for op in COMPARED for kind in CASES[op].kinds[1:]]
)
def test_integers_and_bools_agree_with_pytorch(op, kind):
    for_calls(op, compare, settings().max_examples // 12, DTYPES[kind])
