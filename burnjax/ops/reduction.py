"""Reductions."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import as_array, is_float, widen
from burnjax.core.static import Static
from burnjax.ops.primitive import Kernel, Primitive

_Shape = Static[tuple[int, ...]]


@Kernel
def total(backend: Backend, x: Array) -> Array:
    return jnp.sum(x)


def sum(x: ArrayLike) -> Array:
    """Add all values, giving shape `()`."""
    return _sum(as_array(x, "The input of sum"))


def _sum_forward(backend: Backend, x: Array) -> tuple[Array, _Shape]:
    return total(backend, x), Static(x.shape)


def _sum_backward(backend: Backend, shape: _Shape, dy: Array) -> tuple[Array]:
    return (jnp.broadcast_to(dy, shape.value),)


_sum = Primitive("sum", _sum_forward, _sum_backward)


def mean(x: ArrayLike) -> Array:
    """Average all values, giving shape `()`. The mean of integers is truncated towards zero."""
    values = as_array(x, "The input of mean")
    if is_float(values):
        return (_sum(widen(values)) / values.size).astype(values.dtype)
    if values.dtype == bool or values.size == 0:
        raise TypeError(
            f"mean got {values.size} values of {values.dtype}, but expected floats or at least "
            "one integer. Convert them with x.astype('float32')."
        )
    return _integer_mean(values)


def _integer_mean(x: Array) -> Array:
    """Add quotients and remainders apart, because the plain sum may overflow."""
    wide = x.ravel().astype(
        jnp.promote_types(x.dtype, jnp.uint32 if x.dtype.kind == "u" else jnp.int32)
    )
    count, zero = wide.dtype.type(x.size), wide.dtype.type(0)

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        carry = left[1] >= count - right[1]
        return left[0] + right[0] + carry, left[1] + right[1] - carry * count

    floor, remainder = lax.reduce(jnp.divmod(wide, count), (zero, zero), add, (0,))
    truncated: Array = floor + ((floor < 0) & (remainder > 0))
    return truncated.astype(x.dtype)
