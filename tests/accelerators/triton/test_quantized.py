"""Quantized products give the reference's results: on a GPU, or else in Triton's interpreter."""

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import nn
from burnjax.testing.assertions import assert_close
from tests.accelerators.triton.helpers import in_triton, names
from tests.helpers import normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("block", "dtype"), [(None, "float32"), (8, "float32"), (64, "float16")])
def test_generated_shapes(launches, key, bits, block, dtype):
    rng = np.random.default_rng([bits, block or 0])
    rows, d_input, d_output = (int(rng.integers(*x)) for x in [(2, 40), (70, 200), (17, 50)])
    layer = nn.LinearConfig(d_input, d_output, bias=False).init(key)
    layer = nn.quantize(jax.tree.map(lambda x: x.astype(dtype), layer), bits, block=block)
    x = normal(rows, d_input).astype(dtype)
    x[1, 3] = np.nan
    results = []
    for backend in (in_triton(), "reference"):
        with bj.backend(backend):
            results.append(layer(x))
    assert_close("The result", *results, "the reference", max(np.finfo(dtype).eps, 1e-5))
    assert np.isnan(results[0]).any(1).tolist() == [row == 1 for row in range(rows)]
    assert names(launches) == {"quantized_matmul"}
