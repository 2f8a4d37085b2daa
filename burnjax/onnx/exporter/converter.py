"""Turning a jaxpr into ONNX nodes, through two tables of rules."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import onnx
from jax.extend.core import Literal, Var

from burnjax.core import InputError
from burnjax.core.dtypes import as_plain
from burnjax.onnx.exporter.builder import Builder, UnsupportedError, Value
from burnjax.onnx.exporter.tracing import Tracing

F = TypeVar("F", bound=Callable[..., Any])

# A rule takes the converter, the inputs, and the static options by name. That of a burnjax op may
# return None, and the op then comes out as the JAX primitives that it is made of.
OP_RULES: dict[str, Callable[..., Any]] = {}
PRIMITIVE_RULES: dict[str, Callable[..., Any]] = {}

_LIBRARIES = tuple(f"{x}{os.sep}" for x in (Path(jax.__file__).parent, Path(__file__).parents[2]))


def rule(table: dict[str, Callable[..., Any]], *names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names, function))
        return function

    return register


class Converter(Builder):
    def __init__(self, outer: "Converter | None" = None) -> None:
        super().__init__(outer)
        self.tracing: Tracing = outer.tracing if outer else Tracing(OP_RULES)
        self._stack: list[Any] = outer._stack if outer else []  # The equations now being converted.

    @property
    def result(self) -> Any:
        """The shape and dtype of the first output of the equation at hand."""
        return self._stack[-1].outvars[0].aval

    def convert(self, jaxpr: Any, *inputs: Value) -> list[Value]:
        consts = [
            self.constant(as_plain(x) if isinstance(x, jax.Array) else x)
            for x in getattr(jaxpr, "consts", ())
        ]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return self.constant(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for equation in _needed_equations(jaxpr):
            self._stack.append(equation)
            try:
                results = self._apply(equation, [read(x) for x in equation.invars])
            except UnsupportedError as error:
                raise InputError(
                    f"Cannot export {error} to ONNX. It is called at {self._caller()}. Write that "
                    "step with other ops, or leave it out of the exported model."
                ) from None
            self._stack.pop()
            results = [results] if isinstance(results, Value) else results
            for variable, x in zip(equation.outvars, results, strict=True):
                values[variable] = dataclasses.replace(x, aval=variable.aval)
        return [read(x) for x in jaxpr.outvars]

    def inline(self, function: Callable[..., Any], *inputs: Value | None) -> list[Value]:
        """Convert a function that is written in simpler ops."""
        specs = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        is_wide = any(x.dtype.itemsize == 8 for x in filter(None, inputs))  # In an imported model.
        with jax.enable_x64(is_wide or jax.config.jax_enable_x64):
            return self.convert(self.tracing.trace(function, *specs)[0], *filter(None, inputs))

    def subgraph(self, build: Callable[..., Sequence[Value]], *inputs: Any) -> onnx.GraphProto:
        """Return the graph of `build(converter, *values)`, given its inputs' avals."""
        inner = Converter(self)
        values = [inner.fresh("input", aval) for aval in inputs]
        outputs = {inner.fresh("output").name: x for x in build(inner, *values)}
        return inner.graph(inner.fresh("body").name, values, outputs)

    def typed(self, x: Value, shape: Sequence[Any], dtype: Any) -> Value:
        return dataclasses.replace(x, aval=jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype)))

    def _apply(self, equation: Any, inputs: list[Value]) -> Any:
        if call := self.tracing.call_of(equation):
            given = iter(inputs)
            arrays = [next(given) if is_given else None for is_given in call.is_given]
            if (results := OP_RULES[call.name](self, *arrays, **call.options)) is not None:
                return results
        if (name := equation.primitive.name) not in PRIMITIVE_RULES:
            raise UnsupportedError(f"the JAX op {name}")
        return PRIMITIVE_RULES[name](self, *inputs, **equation.params)

    def _caller(self) -> str:
        """The innermost line outside JAX and burnjax that led to the equation at hand."""
        tracebacks = (x.source_info.traceback for x in reversed(self._stack))
        frames = (frame for each in tracebacks if each for frame in each.frames)
        own = (x for x in frames if not x.file_name.startswith(_LIBRARIES))
        return next((f"{x.file_name}:{x.line_num}" for x in own), "an unknown line")


def _needed_equations(jaxpr: Any) -> list[Any]:
    """An op that has no ONNX form does no harm where its result is dropped."""
    needed, kept = {x for x in jaxpr.outvars if isinstance(x, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            needed.update(x for x in equation.invars if isinstance(x, Var))
            kept.append(equation)
    return kept[::-1]
