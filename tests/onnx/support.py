"""Running a file in ONNX Runtime, and writing small ones."""

from collections.abc import Callable

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import burnjax as bj


class Function(bj.Module):
    function: Callable

    def forward(self, *inputs):
        return self.function(*inputs)


def in_runtime(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_same(found, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)


def check_export(path, model, examples, others, kwargs=(), **options):
    """Export from `examples`, run on `others`, and list the ops. `kwargs` are the last inputs."""
    count = len(examples) - len(kwargs)

    def named(inputs):
        return dict(zip(kwargs, inputs[count:], strict=True))

    bj.onnx.export(model, path, *examples[:count], kwargs=named(examples), **options)
    onnx.checker.check_model(path, full_check=True)
    expected = jax.jit(lambda model, *xs: model(*xs[:count], **named(xs)))(model.valid(), *others)
    assert_same(in_runtime(path, *others), expected)
    return [node.op_type for node in onnx.load(path).graph.node]


def write(path, text, **initializers):
    """Save a graph that is given in ONNX's text format."""
    header = "" if text.lstrip().startswith("<") else '<ir_version: 10, opset_import: ["" : 20]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in initializers.items()
    )
    onnx.save(model, path)
    return path


def with_constant_inputs(model, values):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.input[:], changed.graph.node[:]
    for declared, x in zip(model.graph.input, values, strict=True):
        constant = helper.make_node(
            "Constant", [], [declared.name], value=numpy_helper.from_array(x)
        )
        changed.graph.node.append(constant)
    changed.graph.node.extend(model.graph.node)
    return changed
