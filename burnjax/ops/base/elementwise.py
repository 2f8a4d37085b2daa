"""Elementwise ops: one formula for the value, and one for the backward rule."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, broadcast_shape, check_choice, promoted
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.shapes import unbroadcast

Keeps = Literal["inputs", "output", "nothing"]


def elementwise(
    name: str, value: Formula, rule: Formula, keeps: Keeps = "inputs", delays_scalars: bool = False
) -> Primitive[Array]:
    """Make a primitive from `value(xp, *inputs)` and `rule(xp, dy, *kept)`.

    The rule returns a cotangent for each input, in the output's shape. The inputs broadcast and
    share a dtype, and 16-bit floats are computed in float32 and rounded once. With
    `delays_scalars`, nothing that the rule makes of a scalar input is computed before `dy`.
    """

    def forward(backend: Backend, *inputs: Array) -> tuple[Array, Any]:
        y = _compute(backend, value, inputs, inputs[0].dtype)
        kept = {"inputs": inputs, "output": (y,), "nothing": ()}[keeps]
        return y, (kept, Static(tuple(x.shape for x in inputs)))

    def backward(backend: Backend, saved: Any, dy: Array) -> tuple[Array | None, ...]:
        kept, shapes = saved
        if not is_float(dy):
            return (None,) * len(shapes.value)
        if delays_scalars:
            kept = [x if x.ndim else kernels.delay(backend, x, dy) for x in kept]
        if keeps == "output" and dy.dtype.itemsize < 4:
            # Or XLA starts on the rule before the output is rounded, and keeps that result too.
            kept = (kernels.image_layout(backend).pointwise(lax.optimization_barrier, *kept),)
        cotangents = jax.tree.leaves(_compute(backend, rule, (dy, *kept), dy.dtype))
        if len(cotangents) != len(shapes.value):
            raise TypeError(
                f"The rule of {name} returned {len(cotangents)} cotangents, but expected one for "
                f"each of its {len(shapes.value)} inputs."
            )
        return tuple(map(unbroadcast, cotangents, shapes.value))

    return Primitive(name, forward, backward)


def elementwise_op(
    name: str, value: Formula, rule: Formula, keeps: Keeps = "inputs"
) -> Callable[..., Array]:
    """Make an elementwise op of floats, which runs on every backend.

    Its inputs broadcast and promote, and 16-bit floats are computed in float32.

    Args:
        name: Shows in errors, jaxprs and profiles.
        value: `(xp, *inputs)` to the result. `xp` follows the array API standard.
        rule: `(xp, dy, *kept)` to a cotangent for each input, in the result's shape.
        keeps: What the backward pass holds: the `"inputs"`, the `"output"` or `"nothing"`.

    >>> cube = extend.elementwise_op("cube", lambda xp, x: x**3, lambda xp, dy, x: 3 * x**2 * dy)
    >>> jax.grad(cube)(2.0).item()
    12.0
    """
    check_choice("elementwise_op", "keeps", keeps, get_args(Keeps))
    primitive = elementwise(name, value, rule, keeps)

    def op(*inputs: ArrayLike) -> Array:
        arrays = promoted(name, FLOATS, **{f"inputs[{at}]": x for at, x in enumerate(inputs)})
        broadcast_shape(name, *arrays)
        return primitive(*arrays)

    op.__name__ = op.__qualname__ = name
    return op


def _compute(backend: Backend, formula: Formula, arrays: tuple[Array, ...], dtype: Any) -> Any:
    def in_float32(*arrays: Array) -> Any:
        result = run_formula(backend, formula, *(upcast(x) if is_float(x) else x for x in arrays))
        return jax.tree.map(lambda y: y.astype(dtype), result)

    return kernels.image_layout(backend).pointwise(in_float32, *arrays)
