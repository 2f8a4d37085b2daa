"""Telling a graph's weights from its constants."""

import collections
from typing import Any

import numpy as np
from jax.dtypes import canonicalize_dtype
from numpy.typing import NDArray

from burnjax import nn
from burnjax.core import InputError, Param, State
from burnjax.core.dtypes import ENABLE_X64, describe, is_float
from burnjax.onnx.importer.graph import Graph, Node
from burnjax.onnx.importer.ops import OPS

_MASKING = 1e9  # A float of this size is part of a mask.
_STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}


def take_weights(graph: Graph) -> tuple[dict[str, Any], dict[str, str]]:
    """Move the weights out of `graph.constants`. Return them, and the graph's name for each key."""
    uses = collections.defaultdict(list)
    for node in graph.all_nodes():
        for position, name in enumerate(node.inputs):
            uses[name].append((node, position))
    static, weights, names = _static_names(graph), dict[str, Any](), dict[str, str]()
    for name in [x for x in graph.constants if x not in static and _is_weight(graph.constants[x])]:
        values = graph.constants.pop(name)
        if values.dtype != canonicalize_dtype(values.dtype) and not graph.rounds_at_once(name):
            raise InputError(
                f"its weight {name!r} is {describe(values)}, but JAX has 64-bit types turned off. "
                f"Export the model in float32, or {ENABLE_X64}."
            )
        key, weight = _wrap(name, values, uses[name])
        if key in weights or (key != name and key in graph.constants):
            key = f"{key}_{len(weights)}"
        weights[key], names[key] = weight, name
    return weights, names


def _is_weight(values: NDArray[Any]) -> bool:
    """Exporters also store an epsilon, an exponent or a mask as an initializer."""
    return (
        is_float(values) and values.ndim > 0 and bool((np.abs(values) < np.float32(_MASKING)).all())
    )


def _static_names(graph: Graph) -> set[str]:
    """Return the values on which a shape depends, such as the scales of a Resize."""
    static: set[str] = set()
    for node in reversed(list(graph.all_nodes())):
        is_needed = node.op not in ("Shape", "Size") and not static.isdisjoint(node.outputs)
        static.update(
            name
            for position, name in enumerate(node.inputs)
            if name and (is_needed or OPS[node.op].kind(position) == "static")
        )
    return static


def _wrap(name: str, values: NDArray[Any], uses: list[tuple[Node, int]]) -> tuple[str, Any]:
    """A matrix becomes a Linear, which LoRA and quantization look for."""
    for node, position in uses:
        if (node.op, position) in _STATISTICS:
            return name, State(values)  # type: ignore[arg-type]
        if OPS[node.op].kind(position) == "matrix" and values.ndim == 2:
            # PyTorch names a weight that it has transposed `onnx::MatMul_7`. The node says more.
            by_node = node.name.strip("/").removesuffix("/MatMul").replace("/", ".")
            key = by_node if name.startswith("onnx::") and by_node else name.removesuffix(".weight")
            layout: Any = "col" if node.attributes.get("transB") else "row"
            return key, nn.Linear(Param(values), layout=layout)  # type: ignore[arg-type]
    return name, Param(values)  # type: ignore[arg-type]
