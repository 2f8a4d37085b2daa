"""JAX's elementwise primitives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.dtypes import is_float
from burnjax.onnx.exporter.builder import UnsupportedError, Value
from burnjax.onnx.exporter.converter import PRIMITIVE_RULES, Converter, rule

_SAME_NAME = "add sub mul div neg abs sign max min floor ceil sqrt exp log erf"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_OPS = {
    **{name: name.title() for name in f"{_SAME_NAME} {_TRIGONOMETRY}".split()},
    "add_any": "Add",
    "pow": "Pow",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    **{name: f"Bitwise{name.title()}" for name in ("and", "or", "xor", "not")},
}
_FOR_BOOLS = {"Max": "Or", "Min": "And", "Add": "Or", "Mul": "And"}


def _broadcasting(build: Callable[..., Value]) -> Callable[..., Value]:
    """ONNX broadcasts by itself, so an Expand of an input is put off until it is needed."""

    @functools.wraps(build)
    def convert(g: Converter, *inputs: Value, **options: Any) -> Value:
        small, result = [x.unexpanded or x for x in inputs], g.result
        y = build(g, *small, **options)
        shape = jnp.broadcast_shapes(*(x.shape for x in small))
        return expanded(g, g.typed(y, shape, result.dtype), result.shape)

    return convert


def expanded(g: Converter, x: Value, shape: tuple[Any, ...]) -> Value:
    if x.shape == shape:
        return x
    return dataclasses.replace(g("Expand", x, g.ints(shape)), unexpanded=x)


@_broadcasting
def _direct(g: Converter, *inputs: Value, op: str, **_: Any) -> Value:
    if inputs[0].dtype == bool:
        op = _FOR_BOOLS.get(op, op.removeprefix("Bitwise"))
        if op.startswith(("Less", "Greater")):
            return g(op, *(g.cast(x, np.int32) for x in inputs))
    if op in ("Max", "Min") and inputs[0].dtype == np.int64:
        # ONNX Runtime 1.23 gets these and Clip wrong for some values past 32 bits.
        return g("Where", g("Greater" if op == "Max" else "Less", *inputs), *inputs)
    return g(op, *inputs)


for _name, _op in _OPS.items():
    PRIMITIVE_RULES[_name] = functools.partial(_direct, op=_op)


@rule(PRIMITIVE_RULES, "ne")
@_broadcasting
def not_equal(g: Converter, a: Value, b: Value) -> Value:
    return g("IsNaN", a) if a.name == b.name and is_float(a) else g("Not", g("Equal", a, b))


@rule(PRIMITIVE_RULES, "rem")
@_broadcasting
def remainder(g: Converter, a: Value, b: Value) -> Value:
    return g("Mod", a, b, fmod=1)


@rule(PRIMITIVE_RULES, "rsqrt")
@_broadcasting
def rsqrt(g: Converter, x: Value, **_: Any) -> Value:
    return g("Reciprocal", g("Sqrt", x))


@rule(PRIMITIVE_RULES, "integer_pow", "square")
@_broadcasting
def integer_pow(g: Converter, x: Value, *, y: int = 2) -> Value:
    return g("Mul", x, x) if y == 2 else g("Pow", x, g.constant(y, x.dtype))


@rule(PRIMITIVE_RULES, "round")
def round_(g: Converter, x: Value, *, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return g("Round", x)
    return g.inline(lambda x: jnp.where(abs(x % 1) == 0.5, x + jnp.sign(x) / 2, jnp.round(x)), x)


@rule(PRIMITIVE_RULES, "convert_element_type")
@_broadcasting
def convert_element_type(g: Converter, x: Value, *, new_dtype: Any, **_: Any) -> Value:
    if jnp.issubdtype(new_dtype, jnp.complexfloating):
        raise UnsupportedError("a cast to complex numbers")
    return g.cast(x, new_dtype)


@rule(PRIMITIVE_RULES, "select_n")
@_broadcasting
def select(g: Converter, which: Value, *cases: Value) -> Value:
    y = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = (
            which if which.dtype == bool else g("Equal", which, g.constant(number, which.dtype))
        )
        if case.dtype == bool:  # ONNX Runtime has no Where for these.
            y = g("Or", g("And", chosen, case), g("And", g("Not", chosen), y))
        else:
            y = g("Where", chosen, case, y)
    return y


def _log1p(x: Array) -> Array:
    """Kahan's form keeps the digits of a small `x`, as it does for expm1."""
    u = 1 + x
    return jnp.where(u == 1, x, jnp.where(u > 2, jnp.log(u), jnp.log(u) * x / (u - 1)))


def _expm1(x: Array) -> Array:
    u = jnp.exp(x)
    return jnp.where(u == 1, x, jnp.where(abs(x) > 1, u - 1, (u - 1) * x / jnp.log(u)))


def _atan2(y: Array, x: Array) -> Array:
    angle = jnp.where((x == 0) & (y == 0), 0, jnp.arctan(y / x))
    return jnp.where(x < 0, angle + jnp.where(y < 0, -jnp.pi, jnp.pi), angle)


_FORMULAS: dict[str, Callable[..., Array]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "exp2": lambda x: 2.0**x,
    "erfc": lambda x: 1 - lax.erf(x),
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "lt_to": lambda a, b: (a < b) | ((a == a) & (b != b)),  # In sorting's order, with NaN last.
    "le_to": lambda a, b: (a <= b) | (b != b),
}


def _by_formula(g: Converter, *inputs: Value, formula: Any, **_: Any) -> list[Value]:
    return g.inline(formula, *inputs)


for _name, _formula in _FORMULAS.items():
    PRIMITIVE_RULES[_name] = functools.partial(_by_formula, formula=_formula)
