"""Collecting the nodes and the initializers of an ONNX graph."""

import ast
import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from jax.typing import DTypeLike
from numpy.typing import NDArray
from onnx import helper

_BASE_OPSET = 20
_OPSETS = {"GroupNormalization": 21, "RMSNormalization": 23}  # Only their users need more.
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


class UnsupportedError(Exception):
    """An op that has no ONNX form, in this call at least. The message names it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    name: str
    aval: Any = None  # Its shape and dtype, once it is the value of a JAX variable.
    constant: NDArray[Any] | None = None
    unexpanded: "Value | None" = None  # The same values, for an op that broadcasts by itself.
    linear: "tuple[Value, Value, Value | None] | None" = None  # The operands that it is made of.

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.aval.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.aval.dtype
        return dtype


@dataclasses.dataclass
class Shared:
    """What a graph and its subgraphs have in common."""

    initializers: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    constants: dict[Any, Value] = dataclasses.field(default_factory=dict)
    symbols: dict[str, tuple[Value, int]] = dataclasses.field(default_factory=dict)  # Input, dim.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def opset(self) -> int:
        return max(_BASE_OPSET, *(_OPSETS.get(op, 0) for op in self.counts), 0)


class Builder:
    def __init__(self, outer: "Builder | None" = None) -> None:
        self.shared: Shared = outer.shared if outer else Shared()
        self._nodes: list[onnx.NodeProto] = []
        self._made: dict[Any, list[Value]] = dict(outer._made) if outer else {}

    def fresh(self, stem: str, aval: Any = None) -> Value:
        self.shared.counts[stem] += 1
        return Value(f"/{stem}_{self.shared.counts[stem]}", aval)  # No weight's id starts so.

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(values, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.shared.constants:
            self.shared.constants[key] = Value(name := self.fresh("const").name, array, array)
            self.shared.initializers[name] = array
        return self.shared.constants[key]

    def nodes(self, op: str, count: int, *inputs: Value | None, **attributes: Any) -> list[Value]:
        """Add a node with `count` outputs, unless there is one like it already."""
        names = ["" if x is None else x.name for x in inputs]
        while names and not names[-1]:
            names.pop()
        key = op, count, *names, repr(attributes)
        if key not in self._made:
            outputs = self._made[key] = [self.fresh(op) for _ in range(count)]
            named = [x.name for x in outputs]
            self._nodes.append(helper.make_node(op, names, named, named[0], **attributes))
        return self._made[key]

    def __call__(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.nodes(op, 1, *inputs, **attributes)[0]

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if x.aval is not None and x.dtype == dtype:
            return x
        if x.constant is not None:
            return self.constant(x.constant.astype(dtype))
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        perm = list(map(int, order))
        return x if perm == sorted(perm) else self("Transpose", x, perm=perm)

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        free = [not isinstance(size, int | np.integer) for size in shape]
        if x.aval is not None and x.shape == tuple(shape):
            return x
        if x.constant is not None:
            return self.constant(x.constant.reshape(shape))
        if 0 in shape:
            return self("Reshape", x, self.ints(shape), allowzero=1)
        if sum(free) == 1:
            shape = [-1 if is_free else size for is_free, size in zip(free, shape, strict=True)]
        return self("Reshape", x, self.ints(shape))

    def ints(self, sizes: Iterable[Any]) -> Value:
        """Return a vector of int64. Its entries may be expressions in the free dims."""
        parts = [self._size(ast.parse(str(x).replace("^", "**"), mode="eval").body) for x in sizes]
        if all(x.constant is not None for x in parts):
            return self.constant([x.aval.item() for x in parts], np.int64)
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def scalar(self, size: Any) -> Value:
        return self.reshape(self.ints([size]), ())

    def _size(self, expression: ast.expr) -> Value:
        """JAX prints a symbolic dim in the form in which it parses one."""
        match expression:
            case ast.Constant(value):
                return self.constant([value], np.int64)
            case ast.UnaryOp(ast.USub(), operand):
                x = self._size(operand)
                return self("Neg", x) if x.constant is None else self.constant(-x.constant)
            case ast.Name(name):
                source, dim = self.shared.symbols[name]
                return self("Shape", source, start=dim, end=dim + 1)
            case ast.BinOp(left, operator, right):
                return self(_OPERATORS[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                a, b = self._size(left), self._size(right)
                return self("Div", self("Sub", a, self("Mod", a, b)), b)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), arguments):
                return self(name.title(), *map(self._size, arguments))
        raise UnsupportedError(f"the size {ast.unparse(expression)}")

    def graph(
        self, name: str, inputs: Sequence[Value], outputs: dict[str, Value]
    ) -> onnx.GraphProto:
        """Return the graph, without the nodes that its outputs do not need."""
        needed, kept, sources = set(outputs), [], [x.name for x in outputs.values()]
        nodes = list(self._nodes)
        producers = {name: node for node in nodes for name in node.output}
        read = set().union(*map(names_read, nodes))
        for output, source in zip(outputs, sources, strict=True):
            if source in producers and source not in read and sources.count(source) == 1:
                names = producers[source].output
                names[list(names).index(source)] = output
            else:
                nodes.append(helper.make_node("Identity", [source], [output]))
        for node in reversed(nodes):
            if not needed.isdisjoint(node.output):
                needed |= names_read(node)
                kept.append(node)
        declared = [_declaration(name, x) for name, x in outputs.items()]
        return helper.make_graph(
            kept[::-1], name, [_declaration(x.name, x) for x in inputs], declared
        )


def names_read(node: onnx.NodeProto) -> set[str]:
    inner = (names_read(x) for attribute in node.attribute for x in attribute.g.node)
    return set(node.input).union(*inner)


def _declaration(name: str, x: Value) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
