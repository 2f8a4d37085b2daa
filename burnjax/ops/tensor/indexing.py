"""Reading at positions that an array gives, and choosing by a mask.

An index out of range raises `IndexError` where its value is known. Under jit a read gives NaN, or
JAX's fill value for an integer or a bool, and a Learner raises. Negative indices do not wrap.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import (
    ANY_KIND,
    NUMBERS,
    Shape,
    broadcast_shape,
    check_rank,
    check_shape,
    integer,
    operand,
    promoted,
    resolve_dim,
    scalar_of,
)
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import is_float, kind_of
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.index_checks import check_in_range
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray, take_at
from burnjax.ops.base.primitive import Primitive, without_gradient
from burnjax.ops.base.shapes import unbroadcast
from burnjax.ops.tensor.shape import with_shape


def _indices(op: str, indices: ArrayLike, length: int, gives_nan: bool) -> Array:
    array = operand(op, indices, ("int",), "indices")
    check_in_range(op, array, length, gives_nan=gives_nan)
    return array.astype(jnp.promote_types(array.dtype, jnp.int32))


def _fill_value(dtype: Any) -> float | int | bool:
    if kind_of(dtype) != "int":
        return float("nan") if kind_of(dtype) == "float" else True
    return int(np.iinfo(dtype).min or np.iinfo(dtype).max)


def resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim:][1:])


def checked_positions(
    op: str, x: Array, dim: int, indices: ArrayLike, per_cell: bool, writes: bool = False
) -> tuple[int, Array]:
    """Check indices that have the rank of `x`, or else are one vector for all cells."""
    dim = resolve_dim(op, dim, x.ndim)
    positions = _indices(op, indices, x.shape[dim], gives_nan=is_float(x) and not writes)
    if per_cell:
        length = positions.shape[dim] if positions.ndim == x.ndim else 1
        check_shape(op, "indices", positions, resized(x.shape, dim, length))
    else:
        check_rank(op, "indices", positions, "count")
    return dim, positions


def gather(x: ArrayLike, dim: int, indices: ArrayLike) -> Array:
    """Read along `dim` at `indices`, which has the sizes of `x` in every other dim.

    For `dim=1`, the result at `[i, j]` is `x[i, indices[i, j]]`.

    >>> ops.gather(jnp.array([[1, 2], [3, 4]]), 1, jnp.array([[1], [0]])).tolist()
    [[2], [3]]
    """
    values = operand("gather", x)
    dim, positions = checked_positions("gather", values, dim, indices, per_cell=True)
    return take(values, positions, dim=dim)


def select(x: ArrayLike, dim: int, indices: ArrayLike) -> Array:
    """Take the slices of `dim` that the vector `indices` names."""
    values = operand("select", x)
    dim, positions = checked_positions("select", values, dim, indices, per_cell=False)
    return take(values, positions, dim=dim)


def embedding(weights: ArrayLike, indices: ArrayLike) -> Array:
    """Look up rows: `[n, d]` and `[batch, seq]` give `[batch, seq, d]`."""
    table = operand("embedding", weights, name="weights")
    check_rank("embedding", "weights", table, "n", "d")
    tokens = _indices("embedding", indices, table.shape[0], gives_nan=is_float(table))
    return with_shape(take(table, tokens.ravel(), dim=0), *tokens.shape, table.shape[1])


def in_range(xp: Namespace, x: XpArray, dim: int, indices: XpArray) -> tuple[XpArray, XpArray]:
    """Return a mask that broadcasts against the values, and indices that are safe to use."""
    valid = (indices >= 0) & (indices < x.shape[dim])
    shape = resized((1,) * x.ndim, dim, indices.shape[0]) if indices.ndim == 1 else indices.shape
    return xp.reshape(valid, shape), xp.where(valid, indices, 0)


def read(xp: Namespace, x: XpArray, indices: XpArray, dim: int, fill: float) -> XpArray:
    valid, safe = in_range(xp, x, dim, indices)
    if x.shape[dim] == 0:  # Every index is out of range, but position 0 must exist.
        x = xp.zeros(resized(x.shape, dim, 1), dtype=x.dtype)
    return xp.where(valid, take_at(xp, x, dim, safe), fill)


def _added(xp: Namespace, x: XpArray, indices: XpArray, values: XpArray, dim: int) -> XpArray:
    valid, safe = in_range(xp, x, dim, indices)
    return x if x.shape[dim] == 0 else xp.scatter_add(x, dim, safe, xp.where(valid, values, 0))


def add_at(backend: Backend, x: Array, indices: Array, values: Array, dim: int) -> Array:
    # A 16-bit sum would stop growing after a few hundred repeats of one index.
    wide = jnp.promote_types(x.dtype, jnp.float32 if is_float(x) else jnp.int32)
    total: Array = run_formula(
        backend, _added, x.astype(wide), indices, values.astype(wide), dim=dim
    )
    return total.astype(x.dtype)


def _take_forward(backend: Backend, x: Array, indices: Array, dim: int) -> tuple[Array, Any]:
    taken = run_formula(backend, read, x, indices, dim=dim, fill=_fill_value(x.dtype))
    return taken, (indices, Static(x.shape))


def _take_backward(backend: Backend, saved: Any, dy: Array, dim: int) -> tuple[Array, None]:
    indices, shape = saved
    return add_at(backend, jnp.zeros_like(dy, shape=shape.value), indices, dy, dim), None


take = Primitive("gather", _take_forward, _take_backward)


def one_hot(indices: ArrayLike, num_classes: int) -> Array:
    """Add a last dim of `num_classes` that holds 1 at each index, in the dtype of `indices`."""
    labels = operand("one_hot", indices, NUMBERS, "indices")
    count = integer("one_hot", "num_classes", num_classes, 1)
    check_in_range("one_hot", labels, count, gives_nan=is_float(labels))
    wide = labels.astype(
        jnp.promote_types(labels.dtype, jnp.float32 if is_float(labels) else jnp.int32)
    )
    classes = lax.iota(wide.dtype, num_classes)
    return _one_hot(wide, classes, fill=_fill_value(labels.dtype)).astype(labels.dtype)


def _marked(xp: Namespace, labels: XpArray, classes: XpArray, fill: float) -> XpArray:
    hot = labels[..., None] == classes
    return xp.where(xp.any(hot, axis=-1, keepdims=True), xp.astype(hot, labels.dtype), fill)


_one_hot = without_gradient("one_hot", _marked)


def mask_where(x: ArrayLike, mask: ArrayLike, values: ArrayLike) -> Array:
    """Return `values` where `mask` is true, and `x` elsewhere. All three broadcast."""
    base, others = promoted("mask_where", ANY_KIND, x=x, values=values)
    return _masked("mask_where", base, mask, others)


def mask_fill(x: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Array:
    """Return the scalar `value` where `mask` is true, and `x` elsewhere."""
    base = operand("mask_fill", x)
    return _masked("mask_fill", base, mask, scalar_of("mask_fill", "value", value, base.dtype))


def _masked(op: str, x: Array, mask: ArrayLike, values: Array) -> Array:
    chosen = operand(op, mask, ("bool",), "mask")
    broadcast_shape(op, x, chosen, values)
    return _where(x, chosen, values)


def _where_forward(backend: Backend, x: Array, mask: Array, values: Array) -> tuple[Array, Any]:
    def choose(*arrays: Array) -> Any:
        return run_formula(backend, lambda xp, *arrays: xp.where(*arrays), *arrays)

    return kernels.image_layout(backend).pointwise(choose, mask, values, x), (
        mask,
        Static((x.shape, values.shape)),
    )


def _where_backward(backend: Backend, saved: Any, dy: Array) -> tuple[Array, None, Array]:
    mask, shapes = saved
    dx, dvalues = kernels.image_layout(backend).pointwise(
        lambda mask, dy: (jnp.where(mask, 0, dy), jnp.where(mask, dy, 0)), mask, dy
    )
    return unbroadcast(dx, shapes.value[0]), None, unbroadcast(dvalues, shapes.value[1])


_where = Primitive("mask_where", _where_forward, _where_backward)


def triu(x: ArrayLike, diagonal: int = 0) -> Array:
    """Zero what lies below a diagonal of the last two dims. A positive one is above the main."""
    values = operand("triu", x)
    return mask_fill(values, _diagonals("triu", values) < integer("triu", "diagonal", diagonal), 0)


def tril(x: ArrayLike, diagonal: int = 0) -> Array:
    """Zero what lies above a diagonal of the last two dims. A positive one is above the main."""
    values = operand("tril", x)
    return mask_fill(values, _diagonals("tril", values) > integer("tril", "diagonal", diagonal), 0)


def _diagonals(op: str, x: Array) -> Array:
    check_rank(op, "input", x, "...", "rows", "columns")
    return jnp.arange(x.shape[-1])[None, :] - jnp.arange(x.shape[-2])[:, None]
