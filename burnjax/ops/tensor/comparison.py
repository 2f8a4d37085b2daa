"""Comparisons, logic and bitwise ops. None has a gradient."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax._utils.checks import ANY_KIND, Kinds, operand, resolve_dim, scalar, scalar_of
from burnjax.core.dtypes import is_float
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive, without_gradient
from burnjax.ops.tensor.arithmetic import binary

_BOOLS: Kinds = ("bool",)
_INTS: Kinds = ("int",)


def _operator(name: str, function: Callable[..., Any]) -> Primitive[Array]:
    return without_gradient(name, lambda xp, *arrays: function(*arrays))


_equal = _operator("equal", operator.eq)
_not_equal = _operator("not_equal", operator.ne)
_greater = _operator("greater", operator.gt)
_greater_equal = _operator("greater_equal", operator.ge)
_lower = _operator("lower", operator.lt)
_lower_equal = _operator("lower_equal", operator.le)


def _compare_with(comparison: Primitive[Array], x: ArrayLike, number: Any) -> Array:
    """Compare by value, also with a number that the dtype of `x` cannot hold, such as 2.5."""
    op = f"{comparison.name}_elem"
    values = operand(op, x)
    if is_float(values):
        return comparison(values, scalar_of(op, "the scalar", number, values.dtype))
    dtype = jnp.promote_types(values.dtype, jnp.int32)
    if isinstance(number, Tracer):
        scalar(op, "the scalar", number)
        dtype = jnp.promote_types(dtype, number.dtype)
    try:
        bound = scalar_of(op, "the scalar", number, dtype)
    except ValueError:
        dtype = jnp.result_type(float)
        bound = scalar_of(op, "the scalar", number, dtype)
    return comparison(values.astype(dtype), bound)


def equal(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x == y`."""
    return binary(_equal, x, y, ANY_KIND)


def equal_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x == scalar`."""
    return _compare_with(_equal, x, scalar)


def not_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x != y`."""
    return binary(_not_equal, x, y, ANY_KIND)


def not_equal_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x != scalar`."""
    return _compare_with(_not_equal, x, scalar)


def greater(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x > y`."""
    return binary(_greater, x, y, ANY_KIND)


def greater_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x > scalar`."""
    return _compare_with(_greater, x, scalar)


def greater_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x >= y`."""
    return binary(_greater_equal, x, y, ANY_KIND)


def greater_equal_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x >= scalar`."""
    return _compare_with(_greater_equal, x, scalar)


def lower(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x < y`."""
    return binary(_lower, x, y, ANY_KIND)


def lower_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x < scalar`."""
    return _compare_with(_lower, x, scalar)


def lower_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x <= y`."""
    return binary(_lower_equal, x, y, ANY_KIND)


def lower_equal_elem(x: ArrayLike, scalar: ArrayLike) -> Array:
    """Return `x <= scalar`."""
    return _compare_with(_lower_equal, x, scalar)


def is_nan(x: ArrayLike) -> Array:
    """Mark the NaNs."""
    return _is_nan(operand("is_nan", x))


_is_nan = without_gradient("is_nan", lambda xp, x: xp.isnan(x))


def bool_and(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x & y` of bools."""
    return binary(_bool_and, x, y, _BOOLS)


def bool_or(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x | y` of bools."""
    return binary(_bool_or, x, y, _BOOLS)


def bool_xor(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x ^ y` of bools."""
    return binary(_bool_xor, x, y, _BOOLS)


def bool_not(x: ArrayLike) -> Array:
    """Return `~x` of bools."""
    return _bool_not(operand("bool_not", x, _BOOLS))


_bool_and = _operator("bool_and", operator.and_)
_bool_or = _operator("bool_or", operator.or_)
_bool_xor = _operator("bool_xor", operator.xor)
_bool_not = _operator("bool_not", operator.invert)


def bitwise_and(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x & y` of integers."""
    return binary(_bitwise_and, x, y, _INTS)


def bitwise_or(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x | y` of integers."""
    return binary(_bitwise_or, x, y, _INTS)


def bitwise_xor(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x ^ y` of integers."""
    return binary(_bitwise_xor, x, y, _INTS)


def bitwise_not(x: ArrayLike) -> Array:
    """Return `~x` of integers."""
    return _bitwise_not(operand("bitwise_not", x, _INTS))


_bitwise_and = _operator("bitwise_and", operator.and_)
_bitwise_or = _operator("bitwise_or", operator.or_)
_bitwise_xor = _operator("bitwise_xor", operator.xor)
_bitwise_not = _operator("bitwise_not", operator.invert)


def bitwise_left_shift(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x << y`. A shift that is negative, or the dtype's width or more, gives 0."""
    return binary(_left_shift, x, y, _INTS)


def bitwise_right_shift(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x >> y`, which keeps the sign. A shift out of range leaves only the sign."""
    return binary(_right_shift, x, y, _INTS)


_left_shift = _operator("bitwise_left_shift", operator.lshift)
_right_shift = _operator("bitwise_right_shift", operator.rshift)


def any(x: ArrayLike) -> Array:
    """Say whether some value is not zero, with shape `()`."""
    return _any(operand("any", x), dim=None)


def any_dim(x: ArrayLike, dim: int) -> Array:
    """Say whether some value along `dim` is not zero, keeping `dim`."""
    values = operand("any_dim", x)
    return _any(values, dim=resolve_dim("any_dim", dim, values.ndim))


def all(x: ArrayLike) -> Array:
    """Say whether no value is zero, with shape `()`."""
    return bool_not(any(equal_elem(operand("all", x), 0)))


def all_dim(x: ArrayLike, dim: int) -> Array:
    """Say whether no value along `dim` is zero, keeping `dim`."""
    values = operand("all_dim", x)
    return bool_not(any_dim(equal_elem(values, 0), resolve_dim("all_dim", dim, values.ndim)))


def _some_nonzero(xp: Namespace, x: XpArray, dim: int | None) -> XpArray:
    return xp.any(x != 0, axis=dim, keepdims=dim is not None)


_any = without_gradient("any", _some_nonzero)
