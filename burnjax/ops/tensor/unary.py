"""Functions of one array, value by value."""

import math

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, NUMBERS, operand
from burnjax.core.dtypes import is_float
from burnjax.ops.base.elementwise import Keeps, elementwise
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.primitive import Primitive

# The backward rules of the array namespace's functions, from the input `x` or the output `y`.
_RULES_BY_INPUT: dict[str, Formula] = {
    "log": lambda xp, dy, x: dy / x,
    "log1p": lambda xp, dy, x: dy / (1 + x),
    "erf": lambda xp, dy, x: dy * xp.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "sin": lambda xp, dy, x: dy * xp.cos(x),
    "cos": lambda xp, dy, x: -dy * xp.sin(x),
    "sinh": lambda xp, dy, x: dy * xp.cosh(x),
    "cosh": lambda xp, dy, x: dy * xp.sinh(x),
    "asin": lambda xp, dy, x: dy / xp.sqrt((1 - x) * (1 + x)),
    "acos": lambda xp, dy, x: -dy / xp.sqrt((1 - x) * (1 + x)),
    "atan": lambda xp, dy, x: dy / (1 + x * x),
    "asinh": lambda xp, dy, x: dy / xp.hypot(x, xp.ones_like(x)),
    "acosh": lambda xp, dy, x: dy / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),
    "atanh": lambda xp, dy, x: dy / ((1 - x) * (1 + x)),
}
_RULES_BY_OUTPUT: dict[str, Formula] = {
    "sqrt": lambda xp, dy, y: dy / (2 * y),
    "exp": lambda xp, dy, y: dy * y,
    "tan": lambda xp, dy, y: dy * (1 + y * y),
    "tanh": lambda xp, dy, y: dy * (1 - y) * (1 + y),
}


def _standard(name: str, rule: Formula, keeps: Keeps) -> Primitive[Array]:
    """Make a primitive whose value is the array namespace's function of the same name."""
    return elementwise(name, lambda xp, x: getattr(xp, name)(x), rule, keeps)


_PRIMITIVES = {
    **{name: _standard(name, rule, "inputs") for name, rule in _RULES_BY_INPUT.items()},
    **{name: _standard(name, rule, "output") for name, rule in _RULES_BY_OUTPUT.items()},
}


def _apply(name: str, x: ArrayLike) -> Array:
    return _PRIMITIVES[name](operand(name, x, FLOATS))


def abs(x: ArrayLike) -> Array:
    """Return the magnitude. The gradient at 0 is 0."""
    return _abs(operand("abs", x, NUMBERS))


# As a product, so that JAX's own gradient at 0 is 0 too.
_abs = elementwise("abs", lambda xp, x: x * xp.sign(x), lambda xp, dy, x: dy * xp.sign(x))


def recip(x: ArrayLike) -> Array:
    """Return `1 / x`."""
    return _recip(operand("recip", x, FLOATS))


_recip = elementwise("recip", lambda xp, x: 1 / x, lambda xp, dy, y: -dy * y * y, keeps="output")


def sqrt(x: ArrayLike) -> Array:
    """Return the square root."""
    return _apply("sqrt", x)


def exp(x: ArrayLike) -> Array:
    """Return `e ** x`."""
    return _apply("exp", x)


def log(x: ArrayLike) -> Array:
    """Return the natural logarithm."""
    return _apply("log", x)


def log1p(x: ArrayLike) -> Array:
    """Return `log(1 + x)`, accurately for small `x`."""
    return _apply("log1p", x)


def erf(x: ArrayLike) -> Array:
    """Return the error function."""
    return _apply("erf", x)


def sin(x: ArrayLike) -> Array:
    """Return the sine of radians."""
    return _apply("sin", x)


def cos(x: ArrayLike) -> Array:
    """Return the cosine of radians."""
    return _apply("cos", x)


def tan(x: ArrayLike) -> Array:
    """Return the tangent of radians."""
    return _apply("tan", x)


def sinh(x: ArrayLike) -> Array:
    """Return the hyperbolic sine."""
    return _apply("sinh", x)


def cosh(x: ArrayLike) -> Array:
    """Return the hyperbolic cosine."""
    return _apply("cosh", x)


def tanh(x: ArrayLike) -> Array:
    """Return the hyperbolic tangent."""
    return _apply("tanh", x)


def asin(x: ArrayLike) -> Array:
    """Return the inverse sine."""
    return _apply("asin", x)


def acos(x: ArrayLike) -> Array:
    """Return the inverse cosine."""
    return _apply("acos", x)


def atan(x: ArrayLike) -> Array:
    """Return the inverse tangent."""
    return _apply("atan", x)


def asinh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic sine."""
    return _apply("asinh", x)


def acosh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic cosine."""
    return _apply("acosh", x)


def atanh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic tangent."""
    return _apply("atanh", x)


def _zero_grad_op(name: str) -> Primitive[Array]:
    return _standard(name, lambda xp, dy: xp.zeros_like(dy), keeps="nothing")


_sign, _floor, _ceil, _round = map(_zero_grad_op, ("sign", "floor", "ceil", "round"))


def sign(x: ArrayLike) -> Array:
    """Return -1, 0 or 1."""
    return _sign(operand("sign", x, NUMBERS))


def floor(x: ArrayLike) -> Array:
    """Round down."""
    return _to_whole(_floor, x)


def ceil(x: ArrayLike) -> Array:
    """Round up."""
    return _to_whole(_ceil, x)


def round(x: ArrayLike) -> Array:
    """Round to the nearest whole number, and halves to the even one."""
    return _to_whole(_round, x)


def _to_whole(rounding: Primitive[Array], x: ArrayLike) -> Array:
    values = operand(rounding.name, x, NUMBERS)
    return rounding(values) if is_float(values) else values
