"""Sums and products. A reduction over one dim keeps it, and one over all gives shape `()`.

The result has the input's dtype, but 16-bit floats are accumulated in float32.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, NUMBERS, Shape, operand, resolve_dim
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.static import Static
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive, without_gradient
from burnjax.ops.tensor.arithmetic import div_scalar, mul, sub
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.shape import flatten, with_shape


def _along(op: str, x: ArrayLike, dim: int, primitive: Primitive[Array]) -> Array:
    values = operand(op, x, NUMBERS)
    return primitive(values, dim=resolve_dim(op, dim, values.ndim))


def _accumulate(backend: Backend, formula: Formula, x: Array) -> Array:
    result: Array = run_formula(backend, formula, upcast(x) if is_float(x) else x)
    return result.astype(x.dtype)


def upcast_op(x: Array) -> Array:
    return cast(x, jnp.promote_types(x.dtype, jnp.float32))


def sum(x: ArrayLike) -> Array:
    """Add all values, to shape `()`."""
    return _sum(operand("sum", x, NUMBERS), dim=None)


def sum_dim(x: ArrayLike, dim: int) -> Array:
    """Add along `dim`, which is kept with size 1."""
    return _along("sum_dim", x, dim, _sum)


def _sum_forward(backend: Backend, x: Array, dim: int | None) -> tuple[Array, Static[Shape]]:
    total = _accumulate(backend, lambda xp, x: xp.sum(x, axis=dim, keepdims=dim is not None), x)
    return total, Static(x.shape)


def _sum_backward(
    backend: Backend, shape: Static[Shape], dy: Array, dim: int | None
) -> tuple[Array]:
    return (jnp.broadcast_to(dy, shape.value),)


_sum = Primitive("sum", _sum_forward, _sum_backward)


def mean(x: ArrayLike) -> Array:
    """Average all values, to shape `()`. The mean of integers is truncated towards zero."""
    values = operand("mean", x, NUMBERS)
    if is_float(values):
        return cast(div_scalar(sum(upcast_op(values)), _as_number(values.size)), values.dtype)
    return with_shape(mean_dim(flatten(values), 0))


def mean_dim(x: ArrayLike, dim: int) -> Array:
    """Average along `dim`, which is kept. The mean of integers is truncated towards zero."""
    values = operand("mean_dim", x, NUMBERS)
    dim = resolve_dim("mean_dim", dim, values.ndim)
    if is_float(values):
        total = sum_dim(upcast_op(values), dim)
        return cast(div_scalar(total, _as_number(values.shape[dim])), values.dtype)
    if values.shape[dim] == 0:
        raise ValueError(
            f"mean got no integers along dim {dim} of {values.shape}, but expected some."
        )
    return _integer_mean(cast(values, jnp.promote_types(values.dtype, jnp.int32)), dim=dim).astype(
        values.dtype
    )


def _as_number(size: Any) -> Any:
    return size if isinstance(size, int) else jnp.asarray(size)  # A symbolic size is traced.


def _truncated_mean(xp: Namespace, x: XpArray, dim: int) -> XpArray:
    """Add quotients and remainders apart, because the plain sum may overflow."""
    count = x.shape[dim]
    quotients, remainders = x // count, x % count
    # The float sum of the remainders finds the carry roughly, and their wrapping sum exactly.
    total = xp.sum(xp.astype(remainders, xp.float32), axis=dim, keepdims=True)
    rough = xp.astype(total / count, x.dtype)
    rest = xp.astype(xp.sum(remainders, axis=dim, keepdims=True), x.dtype) - rough * count
    floor = xp.astype(xp.sum(quotients, axis=dim, keepdims=True), x.dtype) + rough + rest // count
    return floor + xp.astype((floor < 0) & (rest % count != 0), x.dtype)


_integer_mean = without_gradient("mean", _truncated_mean)


def var(x: ArrayLike, dim: int) -> Array:
    """Return the unbiased variance along `dim`, which is kept. It divides by `n - 1`."""
    return _variance("var", x, dim, correction=1)


def var_bias(x: ArrayLike, dim: int) -> Array:
    """Return the biased variance along `dim`, which is kept. It divides by `n`."""
    return _variance("var_bias", x, dim, correction=0)


def _variance(op: str, x: ArrayLike, dim: int, correction: int) -> Array:
    values = operand(op, x, FLOATS)
    count = values.shape[resolve_dim(op, dim, values.ndim)]
    centred = sub(upcast_op(values), mean_dim(upcast_op(values), dim))
    divisor = _as_number(count - correction if count != 0 else 0)
    return cast(div_scalar(sum_dim(mul(centred, centred), dim), divisor), values.dtype)


def cumsum(x: ArrayLike, dim: int) -> Array:
    """Return the running sum along `dim`."""
    return _along("cumsum", x, dim, _cumsum)


def _cumsum_forward(backend: Backend, x: Array, dim: int) -> tuple[Array, None]:
    return _accumulate(backend, lambda xp, x: xp.cumulative_sum(x, axis=dim), x), None


def _cumsum_backward(backend: Backend, _: None, dy: Array, dim: int) -> tuple[Array]:
    return (jnp.flip(_cumsum_forward(backend, jnp.flip(dy, dim), dim)[0], dim),)


_cumsum = Primitive("cumsum", _cumsum_forward, _cumsum_backward)


def prod(x: ArrayLike) -> Array:
    """Multiply all values, to shape `()`."""
    return with_shape(_prod(flatten(operand("prod", x, NUMBERS)), dim=0))


def prod_dim(x: ArrayLike, dim: int) -> Array:
    """Multiply along `dim`, which is kept with size 1."""
    return _along("prod_dim", x, dim, _prod)


def _product_before(backend: Backend, x: Array, dim: int) -> Array:
    """The product of all that precedes each value. Dividing by the value would fail at a zero."""
    return _shifted(_cumprod_forward(backend, x, dim)[0], dim, by=1)


def _shifted(x: Array, dim: int, by: int) -> Array:
    amounts = [(by, -by, 0) if each == dim else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, x.dtype.type(1), amounts)


def _prod_forward(backend: Backend, x: Array, dim: int) -> tuple[Array, Array]:
    return _accumulate(backend, lambda xp, x: xp.prod(x, axis=dim, keepdims=True), x), x


def _prod_backward(backend: Backend, x: Array, dy: Array, dim: int) -> tuple[Array]:
    before = _product_before(backend, upcast(x), dim)
    after = jnp.flip(_product_before(backend, jnp.flip(upcast(x), dim), dim), dim)
    return ((dy * before * after).astype(x.dtype),)


_prod = Primitive("prod", _prod_forward, _prod_backward)


def cumprod(x: ArrayLike, dim: int) -> Array:
    """Return the running product along `dim`."""
    return _along("cumprod", x, dim, _cumprod)


def _cumprod_forward(backend: Backend, x: Array, dim: int) -> tuple[Array, Array]:
    return _accumulate(backend, lambda xp, x: xp.cumulative_prod(x, axis=dim), x), x


def _cumprod_backward(backend: Backend, x: Array, dy: Array, dim: int) -> tuple[Array]:
    # dx_i = (x_0 ... x_{i-1}) s_i, where s_i = dy_i + x_{i+1} s_{i+1}.
    def compose(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0] * earlier[0], later[1] * earlier[0] + earlier[1]

    steps = _shifted(upcast(x), dim, by=-1), upcast(dy)
    _, tails = lax.associative_scan(compose, steps, reverse=True, axis=dim)
    return ((_product_before(backend, upcast(x), dim) * tails).astype(x.dtype),)


_cumprod = Primitive("cumprod", _cumprod_forward, _cumprod_backward)
