"""Tracing a function to a jaxpr in which each burnjax op can still be told."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from burnjax.core import backend
from burnjax.ops._internal import Recorder

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class OpCall:
    name: str
    options: dict[str, Any]
    is_given: list[bool]  # For each array, which may be None.
    shapes: list[Any]  # Of the inputs and outputs. vmap and grad change them, and so the meaning.


class Tracing(Recorder):
    """Puts each op that `names` has in a jit of its own, whose name leads to its options."""

    def __init__(self, names: Any) -> None:
        self._names = names
        self._calls: dict[str, OpCall] = {}

    def record(self, name: str, run: Callable[..., T], arrays: Any, options: dict[str, Any]) -> T:
        if name not in self._names:
            return run(*arrays)

        def call(*arrays: Any) -> T:
            return run(*arrays)

        call.__name__ = f"{name} #{len(self._calls)}"
        found = self._calls[call.__name__] = OpCall(
            name, options, [x is not None for x in arrays], []
        )
        result: T = jax.jit(call)(*arrays)
        found.shapes.extend(jax.typeof(x).shape for x in jax.tree.leaves((arrays, result)))
        return result

    def call_of(self, equation: Any) -> OpCall | None:
        found = self._calls.get(equation.params.get("name"))
        shapes = [x.aval.shape for x in (*equation.invars, *equation.outvars)]
        return found if found and found.shapes == shapes else None

    def trace(self, function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
        """Return the closed jaxpr, and the shapes of the result."""
        with backend(self), jax.numpy_rank_promotion("allow"):
            traced: tuple[Any, Any] = jax.make_jaxpr(function, return_shape=True)(*inputs)
        return traced
