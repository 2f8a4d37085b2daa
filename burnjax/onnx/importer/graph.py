"""An ONNX graph as plain data, in which every op and attribute is known to be supported."""

import dataclasses
import typing
from collections.abc import Collection, Iterator
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from burnjax.core import InputError
from burnjax.onnx.importer.ops import MAX_OPSET, OPS
from burnjax.onnx.importer.registry import numpy_dtype

STANDARD_DOMAINS = ("", "ai.onnx")
_NARROW = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


@dataclasses.dataclass(frozen=True)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]  # One that is left out has an empty name.
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.op} node {self.name or ''.join(self.outputs[:1])!r}"


@dataclasses.dataclass(frozen=True)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: dict[str, NDArray[Any]]

    def all_nodes(self) -> Iterator[Node]:
        """Those of its subgraphs too, each before the node that holds it."""
        for node in self.nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, Graph):
                    yield from attribute.all_nodes()
            yield node

    def rounds_at_once(self, name: str) -> bool:
        """Whether it uses a value only as a float of at most 32 bits, or for its shape."""
        return name not in self.outputs and all(
            node.op in ("Shape", "Size") or (node.op == "Cast" and node.attributes["to"] in _NARROW)
            for node in self.all_nodes()
            if name in node.inputs
        )


def parse_graph(proto: onnx.GraphProto, opset: int, outer: Collection[str] = ()) -> Graph:
    if unknown := sorted({name for node in proto.node if (name := _unknown_op(node, opset))}):
        raise InputError(f"it uses {', '.join(unknown)}, which burnjax does not import.")
    if proto.sparse_initializer:
        raise InputError("it has sparse initializers, which are not supported.")
    constants = {tensor.name: _array(tensor) for tensor in proto.initializer}
    inputs = tuple(x.name for x in proto.input if x.name not in constants)
    defined, nodes = {"", *outer, *constants, *inputs}, []
    for each in proto.node:
        node = Node(each.op_type, each.name, tuple(each.input), tuple(each.output), {})
        try:
            _check_defined(node.inputs, defined)
            node.attributes.update({x.name: _attribute(x, opset, defined) for x in each.attribute})
            _check_signature(node)
        except InputError as error:
            raise InputError(f"in its {node}, {error}") from None
        defined.update(node.outputs)
        nodes.append(node)
    outputs = tuple(x.name for x in proto.output)
    _check_defined(outputs, defined)
    return Graph(inputs, outputs, tuple(nodes), constants)


def _unknown_op(node: onnx.NodeProto, opset: int) -> str | None:
    if node.domain not in STANDARD_DOMAINS:
        return f"{node.domain}.{node.op_type}"
    if node.op_type not in OPS or not onnx.defs.has(node.op_type, opset):
        return node.op_type
    version = onnx.defs.get_schema(node.op_type, opset).since_version
    return f"{node.op_type} of opset {version}" if version > MAX_OPSET else None


def _check_defined(names: tuple[str, ...], defined: set[str]) -> None:
    for name in names:
        if name not in defined:
            raise InputError(
                f"{name!r} is read before any node computes it. The graph has a cycle, lacks a "
                "node or is not in topological order."
            )


def _check_signature(node: Node) -> None:
    signature = OPS[node.op].signature
    for name, value in node.attributes.items():
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind != parameter.KEYWORD_ONLY or name == "outputs":
            raise InputError(f"the attribute {name} is not supported.")
        choices = typing.get_args(parameter.annotation)
        if typing.get_origin(parameter.annotation) is Literal and value not in choices:
            raise InputError(f"{name}={value!r} is not supported, but only one of {choices}.")
    if "outputs" in signature.parameters:
        node.attributes["outputs"] = max(at + 1 for at, x in enumerate(node.outputs) if x or not at)
    try:
        signature.bind(*node.inputs, **node.attributes)
    except TypeError as error:
        raise InputError(f"the inputs and attributes do not fit the op: {error}.") from None


def _attribute(proto: onnx.AttributeProto, opset: int, defined: set[str]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.GraphProto):
            return parse_graph(value, opset, defined)
        if isinstance(value, onnx.TensorProto):
            return _array(value)
        if isinstance(value, list):
            return tuple(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(proto))


def _array(tensor: onnx.TensorProto) -> NDArray[Any]:
    dtype = numpy_dtype(tensor.data_type)
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor), dtype)
    except ValueError as error:
        raise InputError(f"the tensor {tensor.name!r} is damaged: {error}.") from None
