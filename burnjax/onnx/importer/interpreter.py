"""Running a graph, node by node."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from burnjax import nn
from burnjax.core import InputError
from burnjax.onnx.importer.graph import Graph, Node
from burnjax.onnx.importer.ops import OPS
from burnjax.onnx.importer.registry import to_jax
from burnjax.ops._internal import BadIndexError


def run_graph(graph: Graph, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
    values = {"": None, **outer, **graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    for node in graph.nodes:
        try:
            results = _run_node(node, values)
        except IndexError as error:
            raise BadIndexError(f"In the {node}: {error}") from error
        except (ValueError, TypeError) as error:
            raise InputError(f"In the {node}: {error}") from error
        if any(node.outputs[len(results) :]):
            raise InputError(f"The {node} has outputs past its {len(results)} supported ones.")
        values.update((name, x) for name, x in zip(node.outputs, results, strict=False) if name)
    return [_without_layer(values[name]) for name in graph.outputs]


def _run_node(node: Node, values: dict[str, Any]) -> list[Any]:
    op = OPS[node.op]
    kinds = [op.kind(position) for position in range(len(node.inputs))]
    attributes = {
        name: functools.partial(run_graph, x, values) if isinstance(x, Graph) else x
        for name, x in node.attributes.items()
    }
    is_constant = op.is_foldable and all(
        kind == "static" or not isinstance(values[name], jax.Array | nn.Linear)
        for kind, name in zip(kinds, node.inputs, strict=True)
    )

    def call() -> list[Any]:
        named = zip(kinds, node.inputs, strict=True)
        inputs = [_as_kind(kind, name, values[name], is_constant) for kind, name in named]
        results = op.function(*inputs, **attributes)
        return list(results) if isinstance(results, tuple | list) else [results]

    if not is_constant:
        return call()
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        return [np.asarray(x) for x in call()]


def _as_kind(kind: str, name: str, value: Any, is_constant: bool) -> Any:
    if value is None or (kind == "matrix" and isinstance(value, nn.Linear)):
        return value
    value = _without_layer(value)
    if kind == "static":
        if isinstance(value, Tracer):
            raise InputError(
                f"{name!r} decides a shape, but depends on the values of an input or a weight. "
                "Such a data-dependent shape cannot be traced: call the model outside jit and grad."
            )
        return np.asarray(value)
    stays = kind == "any" or (kind == "tensor" and is_constant)
    return value if stays else to_jax(value, repr(name))


def _without_layer(value: Any) -> Any:
    return value.weight.value if isinstance(value, nn.Linear) else value
