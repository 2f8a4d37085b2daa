"""Writing at positions that an array gives.

An index out of range raises `IndexError` where its value is known. Under jit its write is dropped,
and a Learner raises.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import ANY_KIND, check_choice, check_shape, promoted
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, upcast
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Combine, Namespace, XpArray, other_factors, take_at
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.indexing import (
    add_at,
    checked_positions,
    in_range,
    mask_where,
    read,
    resized,
    take,
)


def scatter(
    x: ArrayLike, dim: int, indices: ArrayLike, values: ArrayLike, update: str = "add"
) -> Array:
    """Combine `values` with `x` where `gather` would read them.

    Args:
        x: The array of which a changed copy is returned.
        dim: The dim along which `indices` count.
        indices: With the sizes of `x` in every dim but `dim`. They may repeat.
        values: In the shape of `indices`.
        update: `"add"`, `"mul"`, `"min"` or `"max"` combines a cell with all its values, as
            PyTorch's `scatter_reduce` does. `"assign"` replaces it by the last of them. Bools add
            by or.

    >>> ops.scatter(jnp.zeros(3), 0, jnp.array([2, 2]), jnp.ones(2)).tolist()
    [0.0, 0.0, 2.0]
    >>> ops.scatter(jnp.ones(3), 0, jnp.array([2, 2]), jnp.array([5.0, 4.0]), "max").tolist()
    [1.0, 1.0, 5.0]
    """
    return _scatter("scatter", x, dim, indices, values, update)


def select_assign(
    x: ArrayLike, dim: int, indices: ArrayLike, values: ArrayLike, update: str = "add"
) -> Array:
    """Combine `values` with `x` where `select` would read them. `update` is as in `scatter`."""
    return _scatter("select_assign", x, dim, indices, values, update)


def _scatter(
    op: str, x: ArrayLike, dim: int, indices: ArrayLike, values: ArrayLike, update: str
) -> Array:
    check_choice(op, "update", update, ["add", "assign", "mul", "min", "max"])
    base, updates = promoted(op, ANY_KIND, x=x, values=values)
    dim, positions = checked_positions(
        op, base, dim, indices, per_cell=op == "scatter", writes=True
    )
    length = positions.shape[dim if positions.ndim > 1 else 0]
    check_shape(op, "values", updates, resized(base.shape, dim, length))
    if update == "add" or 0 in (base.size, updates.size):
        return _add(base, positions, updates, dim=dim)
    if update == "assign":
        return _assign(base, positions, updates, dim)
    return _reduce(base, positions, updates, dim=dim, combine=update)


def _add_forward(
    backend: Backend, x: Array, indices: Array, values: Array, dim: int
) -> tuple[Array, Array]:
    return add_at(backend, x, indices, values, dim), indices


def _add_backward(
    backend: Backend, indices: Array, dy: Array, dim: int
) -> tuple[Array, None, Array]:
    return dy, None, run_formula(backend, read, dy, indices, dim=dim, fill=0)


_add = Primitive("scatter", _add_forward, _add_backward)


def _assign(x: Array, indices: Array, values: Array, dim: int) -> Array:
    """Each cell reads its last value. XLA's own scatter would keep any one of them."""
    axis = dim if indices.ndim > 1 else 0
    order = lax.broadcasted_iota(jnp.int32, indices.shape, axis)
    none = jnp.full(resized(indices.shape, axis, x.shape[dim]), -1, jnp.int32)
    last = _reduce(none, indices, order, dim=axis, combine="max")
    is_written = last >= 0
    if indices.ndim == 1:
        is_written = is_written.reshape(resized((1,) * x.ndim, dim, x.shape[dim]))
    return mask_where(x, is_written, take(values, last, dim=dim))


def _neutral(combine: Combine, dtype: Any) -> float:
    """The value that leaves a cell as it is."""
    if jnp.issubdtype(dtype, jnp.floating):
        return {"mul": 1, "min": math.inf, "max": -math.inf}[combine]
    return {"mul": 1, "min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min}[combine]


def _reduced(
    xp: Namespace,
    x: XpArray,
    indices: XpArray,
    values: XpArray,
    neutral: XpArray,
    dim: int,
    combine: Combine,
) -> XpArray:
    valid, safe = in_range(xp, x, dim, indices)
    return xp.scatter_reduce(x, dim, safe, xp.where(valid, values, neutral), combine)


def _reduce_forward(
    backend: Backend, x: Array, indices: Array, values: Array, dim: int, combine: Combine
) -> tuple[Array, tuple[Array, ...]]:
    wide = upcast(x) if is_float(x) else x.astype(jnp.int32 if x.dtype == bool else x.dtype)
    neutral = jnp.asarray(_neutral(combine, wide.dtype), wide.dtype)
    arrays = wide, indices, values.astype(wide.dtype), neutral
    y = run_formula(backend, _reduced, *arrays, dim=dim, combine=combine).astype(x.dtype)
    return y, (x, indices, values, y)


def _product_rule(
    xp: Namespace, dy: XpArray, x: XpArray, indices: XpArray, values: XpArray, dim: int
) -> tuple[XpArray, XpArray]:
    valid, safe = in_range(xp, x, dim, indices)
    factors = xp.where(valid, values, 1)
    dvalues = take_at(xp, dy, dim, safe) * other_factors(xp, x, dim, safe, factors)
    return xp.scatter_reduce(dy, dim, safe, factors, "mul"), xp.where(valid, dvalues, 0)


def _extreme_rule(
    xp: Namespace, dy: XpArray, x: XpArray, indices: XpArray, values: XpArray, y: XpArray, dim: int
) -> tuple[XpArray, XpArray]:
    """All that tie for a cell share its cotangent evenly."""
    valid, safe = in_range(xp, x, dim, indices)
    stays, wins = x == y, valid & (values == take_at(xp, y, dim, safe))
    ties = xp.scatter_add(xp.astype(stays, x.dtype), dim, safe, xp.astype(wins, x.dtype))
    share = dy / xp.clip(ties, 1.0, None)
    return xp.where(stays, share, 0), xp.where(wins, take_at(xp, share, dim, safe), 0)


def _reduce_backward(
    backend: Backend, saved: tuple[Array, ...], dy: Array, dim: int, combine: Combine
) -> tuple[Array | None, ...]:
    if not is_float(dy):
        return None, None, None
    x, indices, values, y = saved
    arrays = upcast(dy), upcast(x), indices, upcast(values)
    if combine == "mul":
        dx, dvalues = run_formula(backend, _product_rule, *arrays, dim=dim)
    else:
        dx, dvalues = run_formula(backend, _extreme_rule, *arrays, upcast(y), dim=dim)
    return dx.astype(dy.dtype), None, dvalues.astype(dy.dtype)


_reduce = Primitive("scatter_reduce", _reduce_forward, _reduce_backward)
