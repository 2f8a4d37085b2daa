"""Arithmetic. Operands broadcast and promote, and a scalar form keeps the dtype of `x`."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import (
    FLOATS,
    NUMBERS,
    Kinds,
    broadcast_shape,
    operand,
    promoted,
    scalar_of,
)
from burnjax.ops.base.elementwise import elementwise
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive


def binary(
    primitive: Primitive[Array], x: ArrayLike, y: ArrayLike, kinds: Kinds = NUMBERS
) -> Array:
    operands = promoted(primitive.name, kinds, x=x, y=y)
    broadcast_shape(primitive.name, *operands)
    return primitive(*operands)


def _with_scalar(op: str, primitive: Primitive[Array], x: ArrayLike, number: ArrayLike) -> Array:
    values = operand(op, x, NUMBERS)
    return primitive(values, scalar_of(op, "the scalar", number, values.dtype))


def _is_integer(xp: Namespace, x: XpArray) -> bool:
    return bool(xp.isdtype(x.dtype, "integral"))


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x + y`."""
    return binary(_add, x, y)


def add_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x + scalar`."""
    return _with_scalar("add_scalar", _add, x, scalar)


_add = elementwise("add", lambda xp, x, y: x + y, lambda xp, dz: (dz, dz), keeps="nothing")


def sub(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x - y`."""
    return binary(_sub, x, y)


def sub_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x - scalar`."""
    return _with_scalar("sub_scalar", _sub, x, scalar)


_sub = elementwise("sub", lambda xp, x, y: x - y, lambda xp, dz: (dz, -dz), keeps="nothing")


def neg(x: ArrayLike) -> Array:
    """Return `-x`."""
    return _neg(operand("neg", x, NUMBERS))


_neg = elementwise("neg", lambda xp, x: -x, lambda xp, dy: -dy, keeps="nothing")


def mul(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x * y`."""
    return binary(_mul, x, y)


def mul_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x * scalar`."""
    return _with_scalar("mul_scalar", _mul, x, scalar)


_mul = elementwise("mul", lambda xp, x, y: x * y, lambda xp, dz, x, y: (dz * y, dz * x))


def div(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x / y`. Integers truncate towards zero, and give 0 where `y` is 0."""
    return binary(_div, x, y)


def div_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x / scalar`, as `div` does."""
    return _with_scalar("div_scalar", _div, x, scalar)


def _quotient(xp: Namespace, x: XpArray, y: XpArray) -> XpArray:
    if not _is_integer(xp, x):
        return x / y
    return xp.where(y == 0, 0, (x - _truncated_remainder(xp, x, y)) // _divisor(xp, y))


def _divisor(xp: Namespace, y: XpArray) -> XpArray:
    """Each library does something else about an integer 0, so none gets to see one."""
    return xp.where(y == 0, 1, y) if _is_integer(xp, y) else y


_div = elementwise("div", _quotient, lambda xp, dz, x, y: (dz / y, -(dz / y) * (x / y)))


def remainder(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x % y`, which has the sign of `y`."""
    return binary(_remainder, x, y)


def remainder_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x % scalar`, which has the sign of `scalar`."""
    return _with_scalar("remainder_scalar", _remainder, x, scalar)


def fmod(x: ArrayLike, y: ArrayLike) -> Array:
    """Return the remainder of `x / y` that has the sign of `x`."""
    return binary(_fmod, x, y)


def fmod_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return the remainder of `x / scalar` that has the sign of `x`."""
    return _with_scalar("fmod_scalar", _fmod, x, scalar)


def _floored_remainder(xp: Namespace, x: XpArray, y: XpArray) -> XpArray:
    return xp.remainder(x, _divisor(xp, y))


def _truncated_remainder(xp: Namespace, x: XpArray, y: XpArray) -> XpArray:
    return xp.fmod(x, _divisor(xp, y))


def _remainder_like(name: str, value: Any) -> Primitive[Array]:
    # z = x - n y for a whole n. Taking n from z agrees with z even where x / y rounds up to n + 1.
    return elementwise(
        name, value, lambda xp, dz, x, y: (dz, -dz * xp.round((x - value(xp, x, y)) / y))
    )


_remainder = _remainder_like("remainder", _floored_remainder)
_fmod = _remainder_like("fmod", _truncated_remainder)


def powf(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x ** y`. Integers truncate, so a negative power of 2 is 0."""
    return binary(_powf, x, y)


def powf_scalar(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x ** scalar`, as `powf` does."""
    return _with_scalar("powf_scalar", _powf, x, scalar)


def _power(xp: Namespace, x: XpArray, y: XpArray) -> XpArray:
    if not _is_integer(xp, x):
        return xp.pow(x, y)
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, xp.pow(x, xp.abs(y)))


def _power_rule(xp: Namespace, dz: XpArray, x: XpArray, y: XpArray) -> tuple[XpArray, XpArray]:
    # x⁰ is flat in x, and 0ʸ in y. The plain formulas give 0 * inf there.
    dx = y * xp.pow(xp.where((x == 0) & (y == 0), 1, x), y - 1)
    base = xp.where(x == 0, 1, x)
    return dz * dx, dz * xp.pow(base, y) * xp.log(base)


_powf = elementwise("powf", _power, _power_rule)


def atan2(x: ArrayLike, y: ArrayLike) -> Array:
    """Return the angle whose tangent is `x / y`, in the quadrant of the point `(y, x)`."""
    return binary(_atan2, x, y, FLOATS)


def _atan2_rule(xp: Namespace, dz: XpArray, x: XpArray, y: XpArray) -> tuple[XpArray, XpArray]:
    radius = xp.hypot(x, y)
    radius = xp.where(radius == 0, 1, radius)  # The origin gets a gradient of 0.
    return dz * (y / radius) / radius, -dz * (x / radius) / radius


_atan2 = elementwise("atan2", lambda xp, x, y: xp.atan2(x, y), _atan2_rule)


def max_pair(x: ArrayLike, y: ArrayLike) -> Array:
    """Return the larger of `x` and `y`, or a NaN. The gradient of a tie goes to `x`."""
    return binary(_max_pair, x, y)


def min_pair(x: ArrayLike, y: ArrayLike) -> Array:
    """Return the smaller of `x` and `y`, or a NaN. The gradient of a tie goes to `x`."""
    return binary(_min_pair, x, y)


def _choice(name: str, prefers_x: Any) -> Primitive[Array]:
    def pick(xp: Namespace, x: XpArray, y: XpArray, if_x: XpArray, if_y: XpArray) -> XpArray:
        return xp.where(prefers_x(x, y) | xp.isnan(x), if_x, if_y)

    return elementwise(
        name,
        lambda xp, x, y: pick(xp, x, y, x, y),
        lambda xp, dz, x, y: (pick(xp, x, y, dz, 0), pick(xp, x, y, 0, dz)),
    )


_max_pair = _choice("max_pair", lambda x, y: x >= y)
_min_pair = _choice("min_pair", lambda x, y: x <= y)


def clamp_min(x: ArrayLike, min: ArrayLike) -> Array:
    """Raise `x` to at least the scalar `min`. On the bound, the gradient is 1."""
    return _with_scalar("clamp_min", _max_pair, x, min)


def clamp_max(x: ArrayLike, max: ArrayLike) -> Array:
    """Lower `x` to at most the scalar `max`. On the bound, the gradient is 1."""
    return _with_scalar("clamp_max", _min_pair, x, max)


def clamp(x: ArrayLike, min: ArrayLike, max: ArrayLike) -> Array:
    """Keep `x` between two scalars. On a bound, the gradient is 1."""
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"clamp got min={min} and max={max}, but expected min <= max.")
    values = operand("clamp", x, NUMBERS)
    return _clamp(
        values, *(scalar_of("clamp", "a bound", each, values.dtype) for each in (min, max))
    )


def _clamped(xp: Namespace, x: XpArray, low: XpArray, high: XpArray) -> XpArray:
    raised = xp.where((x < low) | xp.isnan(low), low, x)
    return xp.where((x > high) | xp.isnan(high) | ((low > high) & ~xp.isnan(x)), high, raised)


def _clamp_rule(
    xp: Namespace, dy: XpArray, x: XpArray, low: XpArray, high: XpArray
) -> tuple[XpArray, ...]:
    is_low, is_high = x < low, (x > high) | (low > high)
    return tuple(
        xp.where(where, dy, 0) for where in (~(is_low | is_high), is_low & ~is_high, is_high)
    )


# XLA would compare in the forward pass, and keep the result beside `x`.
_clamp = elementwise("clamp", _clamped, _clamp_rule, delays_scalars=True)
