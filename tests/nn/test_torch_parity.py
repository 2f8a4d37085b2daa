"""Layers and losses against PyTorch, in value and gradient, over generated options."""

import zlib

import jax
import numpy as np
import pytest
from hypothesis import settings

from burnjax.testing.assertions import compiled, uneven_like, value_and_gradients
from tests.helpers import drawn
from tests.nn.catalogue import build

torch = pytest.importorskip("torch", reason="PyTorch is the oracle here. Install burnjax[torch].")

from tests.nn.twins import SIMPLE, WITH_MANY_OPTIONS, Pick  # noqa: E402

TWINS, DRAWS = SIMPLE | WITH_MANY_OPTIONS, settings().max_examples // 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "draw"),
    [(name, draw) for name in TWINS for draw in range(DRAWS // 3 if name in SIMPLE else DRAWS)],
)
def test_a_layer_agrees_with_pytorch(name, draw, key, x64):
    config, inputs, theirs, ours = TWINS[name](Pick([zlib.crc32(name.encode()), draw]))
    has_weights = not type(config).__name__.endswith("LossConfig")
    layer = drawn(lambda: build(config, key), np.float64) if has_weights else config.init()
    params, floats = layer.params(), [x for x in inputs if x.dtype.kind == "f"]

    def run(*arrays):
        model = layer.with_params(dict(zip(params, arrays, strict=False))).valid()
        return ours(model, *(arrays[len(params) :] or inputs))

    output, grads = compiled(lambda *x: value_and_gradients(run, *x))(*params.values(), *floats)

    weights = {id: torch.tensor(x, requires_grad=True) for id, x in layer.into_record().items()}
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    results = jax.tree.leaves(theirs(weights, *tensors))
    expected = [y.detach().numpy() for y in results]
    varied = [weights[id] for id in params] + [x for x in tensors if x.requires_grad]
    expected_grads = torch.autograd.grad(
        results, varied, list(map(torch.tensor, uneven_like(expected)))
    )

    expected += [grad.numpy() for grad in expected_grads]
    for actual, wanted in zip(jax.tree.leaves((output, grads)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-9, 1e-9, strict=True, err_msg=repr(config))
