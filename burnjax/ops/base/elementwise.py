"""Elementwise primitives, from a formula for the value and one for the backward rule."""

from typing import Any, Literal

import jax
from jax import Array

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.static import Static
from burnjax.ops.base.layout import pointwise
from burnjax.ops.base.primitive import Formula, Primitive, run_formula

Keeps = Literal["inputs", "output", "nothing"]


def elementwise(
    name: str, value: Formula, rule: Formula, keeps: Keeps = "inputs"
) -> Primitive[Array]:
    """Make a primitive from `value(xp, *inputs)` and `rule(xp, dy, *kept)`.

    The rule returns a cotangent for each input, in the output's shape. The inputs broadcast and
    share a dtype, and 16-bit floats are computed in float32 and rounded once.
    """

    def forward(backend: Backend, *inputs: Array) -> tuple[Array, Any]:
        y = _compute(backend, value, inputs, inputs[0].dtype)
        kept = {"inputs": inputs, "output": (y,), "nothing": ()}[keeps]
        return y, (kept, Static(tuple(x.shape for x in inputs)))

    def backward(backend: Backend, saved: Any, dy: Array) -> tuple[Array | None, ...]:
        kept, shapes = saved
        if not is_float(dy):
            return (None,) * len(shapes.value)
        cotangents = jax.tree.leaves(_compute(backend, rule, (dy, *kept), dy.dtype))
        return tuple(map(unbroadcast, cotangents, shapes.value))

    return Primitive(name, forward, backward)


def _compute(backend: Backend, formula: Formula, arrays: tuple[Array, ...], dtype: Any) -> Any:
    def in_float32(*arrays: Array) -> Any:
        result = run_formula(backend, formula, *(upcast(x) if is_float(x) else x for x in arrays))
        return jax.tree.map(lambda y: y.astype(dtype), result)

    return pointwise(in_float32, *arrays)


def unbroadcast(cotangent: Array, shape: tuple[int, ...]) -> Array:
    """Sum over the dims along which an input of this shape was repeated."""
    added = cotangent.ndim - len(shape)
    stretched = (dim for dim, size in enumerate(shape, added) if size != cotangent.shape[dim])
    return cotangent.sum((*range(added), *stretched)).reshape(shape)
