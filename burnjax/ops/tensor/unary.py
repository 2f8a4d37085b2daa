"""Functions of one array, value by value."""

import math

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, NUMBERS, operand
from burnjax.core.dtypes import is_float
from burnjax.ops.base.elementwise import Keeps, elementwise
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.primitive import Primitive


def _standard(name: str, rule: Formula, keeps: Keeps = "inputs") -> Primitive[Array]:
    """Make a primitive whose value is the array namespace's function of the same name."""
    return elementwise(name, lambda xp, x: getattr(xp, name)(x), rule, keeps)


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
    return _sqrt(operand("sqrt", x, FLOATS))


_sqrt = _standard("sqrt", lambda xp, dy, y: dy / (2 * y), keeps="output")


def exp(x: ArrayLike) -> Array:
    """Return `e ** x`."""
    return _exp(operand("exp", x, FLOATS))


_exp = _standard("exp", lambda xp, dy, y: dy * y, keeps="output")


def log(x: ArrayLike) -> Array:
    """Return the natural logarithm."""
    return _log(operand("log", x, FLOATS))


_log = _standard("log", lambda xp, dy, x: dy / x)


def log1p(x: ArrayLike) -> Array:
    """Return `log(1 + x)`, accurately for small `x`."""
    return _log1p(operand("log1p", x, FLOATS))


_log1p = _standard("log1p", lambda xp, dy, x: dy / (1 + x))


def erf(x: ArrayLike) -> Array:
    """Return the error function."""
    return _erf(operand("erf", x, FLOATS))


_erf = _standard("erf", lambda xp, dy, x: dy * xp.exp(-x * x) * (2 / math.sqrt(math.pi)))


def sin(x: ArrayLike) -> Array:
    """Return the sine of radians."""
    return _sin(operand("sin", x, FLOATS))


_sin = _standard("sin", lambda xp, dy, x: dy * xp.cos(x))


def cos(x: ArrayLike) -> Array:
    """Return the cosine of radians."""
    return _cos(operand("cos", x, FLOATS))


_cos = _standard("cos", lambda xp, dy, x: -dy * xp.sin(x))


def tan(x: ArrayLike) -> Array:
    """Return the tangent of radians."""
    return _tan(operand("tan", x, FLOATS))


_tan = _standard("tan", lambda xp, dy, y: dy * (1 + y * y), keeps="output")


def sinh(x: ArrayLike) -> Array:
    """Return the hyperbolic sine."""
    return _sinh(operand("sinh", x, FLOATS))


_sinh = _standard("sinh", lambda xp, dy, x: dy * xp.cosh(x))


def cosh(x: ArrayLike) -> Array:
    """Return the hyperbolic cosine."""
    return _cosh(operand("cosh", x, FLOATS))


_cosh = _standard("cosh", lambda xp, dy, x: dy * xp.sinh(x))


def tanh(x: ArrayLike) -> Array:
    """Return the hyperbolic tangent."""
    return _tanh(operand("tanh", x, FLOATS))


_tanh = _standard("tanh", lambda xp, dy, y: dy * (1 - y) * (1 + y), keeps="output")


def asin(x: ArrayLike) -> Array:
    """Return the inverse sine."""
    return _asin(operand("asin", x, FLOATS))


_asin = _standard("asin", lambda xp, dy, x: dy / xp.sqrt((1 - x) * (1 + x)))


def acos(x: ArrayLike) -> Array:
    """Return the inverse cosine."""
    return _acos(operand("acos", x, FLOATS))


_acos = _standard("acos", lambda xp, dy, x: -dy / xp.sqrt((1 - x) * (1 + x)))


def atan(x: ArrayLike) -> Array:
    """Return the inverse tangent."""
    return _atan(operand("atan", x, FLOATS))


_atan = _standard("atan", lambda xp, dy, x: dy / (1 + x * x))


def asinh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic sine."""
    return _asinh(operand("asinh", x, FLOATS))


_asinh = _standard("asinh", lambda xp, dy, x: dy / xp.hypot(x, xp.ones_like(x)))


def acosh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic cosine."""
    return _acosh(operand("acosh", x, FLOATS))


_acosh = _standard("acosh", lambda xp, dy, x: dy / (xp.sqrt(x - 1) * xp.sqrt(x + 1)))


def atanh(x: ArrayLike) -> Array:
    """Return the inverse hyperbolic tangent."""
    return _atanh(operand("atanh", x, FLOATS))


_atanh = _standard("atanh", lambda xp, dy, x: dy / ((1 - x) * (1 + x)))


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
