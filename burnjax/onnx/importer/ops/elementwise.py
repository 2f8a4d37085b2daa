"""Arithmetic, comparisons, logic and casts."""

import functools
from typing import Any, Literal

import numpy as np
from jax import Array, lax

from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.registry import Flag, Tensor, namespace, numpy_dtype, op

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "IsNaN", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Reciprocal")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{name: name.lower() for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Neg": "negative",
    "Not": "logical_not",
    "BitwiseNot": "invert",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _unary(function: str, x: Tensor) -> Tensor:
    return getattr(namespace(x), function)(x)


def _binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    return getattr(namespace(a), function)(a, b)


def _variadic(function: str, *xs: Tensor) -> Tensor:
    return functools.reduce(getattr(namespace(*xs), function), xs)


for _apply, _table in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _name, _function in _table.items():
        op(_name)(functools.partial(_apply, _function))


@op("Mean")
def mean(*xs: Tensor) -> Tensor:
    return _variadic("add", *xs) / len(xs)


@op("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    """Integers round towards zero."""
    return a / b if is_float(a) else (a - namespace(a).fmod(a, b)) // b


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Flag = 0) -> Tensor:
    xp = namespace(a)
    if fmod:
        return xp.fmod(a, b)
    return xp.copysign(a % b, b) if is_float(a) else a % b


@op("Pow")
def power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.shape == () and float(exponent) in (2, 3):
        return x ** int(exponent)  # Products, which are faster than a logarithm.
    xp = namespace(x, exponent)
    return xp.power(xp.asarray(x), xp.asarray(exponent)).astype(x.dtype)


@op("Erf")
def erf(x: Array) -> Array:
    return lax.erf(x)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    xp = namespace(x)
    return xp.isinf(x) & xp.where(x < 0, bool(detect_negative), bool(detect_positive))


@op("BitShift")
def bit_shift(x: Tensor, bits: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << bits if direction == "LEFT" else x >> bits


@op("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    xp = namespace(x)
    x = x if low is None else xp.where(x < low, low, x)
    return x if high is None else xp.where(x > high, high, x)


@op("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return namespace(x).where(condition, x, y)


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.
@op("Cast")
def cast(x: Tensor, *, to: int, saturate: Flag = 1, round_mode: str = "up") -> Tensor:
    return x.astype(numpy_dtype(to))


@op("CastLike", is_foldable=False)
def cast_like(x: Any, like: Any, *, saturate: Flag = 1, round_mode: str = "up") -> Tensor:
    """A constant stays one, whatever it is cast like."""
    return x.astype(like.dtype)
