"""The node tests of the onnx package: each passes or is refused, and none gives a wrong value."""

import collections
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import burnjax as bj
from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.ops import OPS
from tests.onnx.support import with_constant_inputs

FOLDED = {name for name, op in OPS.items() if "tensor" in op.kinds}  # These also run in NumPy.

REFUSAL = re.compile("not import|not supported|are supported|file declares|random key")
# These spell an op out in steps whose rounding misses the op's own expected values.
NAIVE_LOG_SOFTMAX = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded")
IN_FLOAT16 = "test_attention_4d_causal_fp16_expanded"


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


def compare(case, outputs, expected):
    for found, wanted in zip(jax.tree.leaves(outputs), map(as_numpy, expected), strict=True):
        found = np.asarray(found)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if is_float(wanted):
            rtol = max(case.rtol, 2**-6) if wanted.dtype == "bfloat16" else case.rtol  # As ONNX's.
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(found, wanted)


def outcome(case, path):
    inputs, expected = case.data_sets[0]
    onnx.save(case.model, path)
    try:
        outputs = run(path, inputs)
    except (bj.InputError, RuntimeError) as error:
        return "refused" if REFUSAL.search(str(error)) else repr(error)
    try:
        compare(case, outputs, expected)
        if case.model.graph.node[0].op_type in FOLDED and len(case.model.graph.node) == 1:
            onnx.save(with_constant_inputs(case.model, list(map(as_numpy, inputs))), path)
            compare(case, bj.onnx.load(path)(), expected)
    except AssertionError as error:
        if NAIVE_LOG_SOFTMAX.match(case.name):
            feeds = {case.model.graph.input[0].name: inputs[0]}
            compare(case, outputs, ReferenceEvaluator(case.model).run(None, feeds))
            return "rounded"
        if case.name == IN_FLOAT16:
            np.testing.assert_array_max_ulp(np.asarray(outputs), expected[0], 2)
            return "rounded"
        return " ".join(str(error).split())
    return "passed"


@pytest.mark.slow
@pytest.mark.release
def test_the_node_cases(path, x64):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    outcomes = {case.name: outcome(case, path) for case in cases}
    assert {k: x for k, x in outcomes.items() if x not in ("passed", "refused", "rounded")} == {}
    counts = collections.Counter(outcomes.values())
    print(counts)
    assert counts["passed"] >= 1600


def test_the_manual_lists_the_ops():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text("utf-8")
    table = page.partition("| Family | Ops |")[2].partition("\n\n")[0]
    listed = [x.strip() for row in table.splitlines()[2:] for x in row.split("|")[2].split(",")]
    assert sorted(listed) == sorted(OPS)
