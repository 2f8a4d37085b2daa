"""Extremes and sorts. Each finds indices and then gathers, so gradients follow the indices."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import integer, operand, resolve_dim
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive, without_gradient
from burnjax.ops.tensor.indexing import take
from burnjax.ops.tensor.shape import flatten, with_shape
from burnjax.ops.tensor.slicing import narrow

Found = tuple[Array, Array]


def _keys(xp: Namespace, x: XpArray, reverse: bool) -> XpArray:
    """Return numbers in the order of `x`, or in the reverse order. NaN stays NaN."""
    x = xp.astype(x, xp.int32) if x.dtype == xp.bool else x
    if not reverse:
        return x
    return ~x if xp.isdtype(x.dtype, "integral") else -x  # Unlike -x, ~x cannot overflow.


def _first_largest(xp: Namespace, x: XpArray, dim: int, reverse: bool) -> XpArray:
    return xp.astype(xp.argmax(_keys(xp, x, reverse), axis=dim, keepdims=True), xp.int32)


def _sorted_order(xp: Namespace, x: XpArray, dim: int, reverse: bool) -> XpArray:
    return xp.astype(xp.argsort(_keys(xp, x, reverse), axis=dim, stable=True), xp.int32)


def _latest_largest(
    xp: Namespace, x: XpArray, positions: XpArray, dim: int, reverse: bool
) -> XpArray:
    keys = _keys(xp, x, reverse)
    # A key need not equal its own maximum: XLA may compute it twice and round it differently.
    earlier = xp.roll(xp.cumulative_max(keys, dim), 1, axis=dim)  # Position 0 wins either way.
    leads = (keys >= earlier) | xp.isnan(keys)
    return xp.cumulative_max(xp.where(leads, positions, 0), dim)


_argmax = without_gradient("argmax", _first_largest)
_argsort = without_gradient("argsort", _sorted_order)
_running_argmax = without_gradient("cummax", _latest_largest)


def _find(op: str, search: Primitive[Array], x: ArrayLike, dim: int, reverse: bool) -> Found:
    values = operand(op, x)
    dim = resolve_dim(op, dim, values.ndim)
    if search is _argmax and values.shape[dim] == 0:
        raise ValueError(
            f"{op} got no values along dim {dim} of {values.shape}, but expected some."
        )
    if search is _running_argmax:
        positions = lax.broadcasted_iota(jnp.int32, values.shape, dim)
        indices = search(values, positions, dim=dim, reverse=reverse)
    else:
        indices = search(values, dim=dim, reverse=reverse)
    return take(values, indices, dim=dim), indices


def max_dim_with_indices(x: ArrayLike, dim: int) -> Found:
    """Return the first largest value or NaN along `dim`, which is kept, and its index."""
    return _find("max_dim_with_indices", _argmax, x, dim, reverse=False)


def min_dim_with_indices(x: ArrayLike, dim: int) -> Found:
    """Return the first smallest value or NaN along `dim`, which is kept, and its index."""
    return _find("min_dim_with_indices", _argmax, x, dim, reverse=True)


def max_dim(x: ArrayLike, dim: int) -> Array:
    """Return the largest value along `dim`, which is kept. A tie's gradient goes to the first."""
    return _find("max_dim", _argmax, x, dim, reverse=False)[0]


def min_dim(x: ArrayLike, dim: int) -> Array:
    """Return the smallest value along `dim`, which is kept. A tie's gradient goes to the first."""
    return _find("min_dim", _argmax, x, dim, reverse=True)[0]


def argmax(x: ArrayLike, dim: int) -> Array:
    """Return the index of the first largest value along `dim`, which is kept."""
    return _find("argmax", _argmax, x, dim, reverse=False)[1]


def argmin(x: ArrayLike, dim: int) -> Array:
    """Return the index of the first smallest value along `dim`, which is kept."""
    return _find("argmin", _argmax, x, dim, reverse=True)[1]


def max(x: ArrayLike) -> Array:
    """Return the largest value, with shape `()`."""
    return with_shape(_find("max", _argmax, flatten(operand("max", x)), 0, reverse=False)[0])


def min(x: ArrayLike) -> Array:
    """Return the smallest value, with shape `()`."""
    return with_shape(_find("min", _argmax, flatten(operand("min", x)), 0, reverse=True)[0])


def cummax(x: ArrayLike, dim: int) -> Array:
    """Return the largest value so far along `dim`. A tie's gradient goes to the latest."""
    return _find("cummax", _running_argmax, x, dim, reverse=False)[0]


def cummin(x: ArrayLike, dim: int) -> Array:
    """Return the smallest value so far along `dim`. A tie's gradient goes to the latest."""
    return _find("cummin", _running_argmax, x, dim, reverse=True)[0]


def sort_with_indices(x: ArrayLike, dim: int) -> Found:
    """Sort upwards along `dim`, stably and with NaN last. Returns values and indices."""
    return _find("sort_with_indices", _argsort, x, dim, reverse=False)


def sort_descending_with_indices(x: ArrayLike, dim: int) -> Found:
    """Sort downwards along `dim`, stably and with NaN last. Returns values and indices."""
    return _find("sort_descending_with_indices", _argsort, x, dim, reverse=True)


def sort(x: ArrayLike, dim: int) -> Array:
    """Return the values of `sort_with_indices`."""
    return _find("sort", _argsort, x, dim, reverse=False)[0]


def sort_descending(x: ArrayLike, dim: int) -> Array:
    """Return the values of `sort_descending_with_indices`."""
    return _find("sort_descending", _argsort, x, dim, reverse=True)[0]


def argsort(x: ArrayLike, dim: int) -> Array:
    """Return the indices of `sort_with_indices`."""
    return _find("argsort", _argsort, x, dim, reverse=False)[1]


def argsort_descending(x: ArrayLike, dim: int) -> Array:
    """Return the indices of `sort_descending_with_indices`."""
    return _find("argsort_descending", _argsort, x, dim, reverse=True)[1]


def topk_with_indices(x: ArrayLike, k: int, dim: int) -> Found:
    """Return the `k` largest values along `dim`, largest first, and their indices."""
    values, indices = _find("topk", _argsort, x, dim, reverse=True)
    if integer("topk", "k", k, 0) > values.shape[dim]:
        raise ValueError(
            f"topk got k={k}, but expected at most {values.shape[dim]}, the dim's size."
        )
    return narrow(values, dim, 0, k), narrow(indices, dim, 0, k)


def topk(x: ArrayLike, k: int, dim: int) -> Array:
    """Return the values of `topk_with_indices`."""
    return topk_with_indices(x, k, dim)[0]
