"""The node tests of the onnx package: each passes or is refused, and none gives a wrong value."""


import jax
import numpy as np
import onnx
import pytest

import burnjax as bj
from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.ops import OPS
from tests.onnx.support import with_constant_inputs

FOLDED = {name for name, op in OPS.items() if "tensor" in op.kinds}  # These also run in NumPy.

pytestmark = pytest.mark.slow


def as_numpy(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def run(path, inputs):
    model = bj.onnx.load(path)
    inputs = list(map(as_numpy, inputs))
    try:
        return jax.jit(lambda model, *xs: model(*xs))(model, *inputs)
    except bj.InputError as error:
        if "data-dependent" not in str(error):
            raise
    with jax.ensure_compile_time_eval():
        return model(*inputs)


def compare(case, outputs):
    for found, expected in zip(jax.tree.leaves(outputs), case.data_sets[0][1], strict=True):
        found, expected = np.asarray(found), as_numpy(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if is_float(expected):
            # ONNX's own runner allows bfloat16 two steps.
            rtol = max(case.rtol, 2**-6) if expected.dtype == "bfloat16" else case.rtol
            np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(found, expected)


def outcome(case, path):
    inputs = case.data_sets[0][0]
    onnx.save(case.model, path)
    try:
        compare(case, run(path, inputs))
        if case.model.graph.node[0].op_type in FOLDED:
            onnx.save(with_constant_inputs(case.model, list(map(as_numpy, inputs))), path)
            compare(case, bj.onnx.load(path)())
    except bj.InputError as error:
        return "refused", str(error)
    except RuntimeError as error:
        return "refused" if "random key" in str(error) else "wrong", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""
