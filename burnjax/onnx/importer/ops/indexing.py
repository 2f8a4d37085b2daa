"""Gathering, scattering and choosing. An index out of range is treated as in `burnjax.ops`."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.registry import Flag, Static, Tensor, namespace, op
from burnjax.ops._internal import check_in_range

Reduction = Literal["none", "add", "mul", "max", "min"]


def _checked(x: Tensor, axis: int, indices: Tensor, writes: bool = False) -> Tensor:
    """JAX would wrap a 64-bit index to 32 bits before it looks at its range."""
    length = x.shape[axis]
    check_in_range(
        "An ONNX op", indices, length, gives_nan=is_float(x) and not writes, first=-length
    )
    return indices.clip(-length - 1, length) if indices.dtype == np.int64 else indices


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return namespace(x).take(x, _checked(x, axis, indices), axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    reach = [slice(n) for n in indices.shape]
    reach[axis] = slice(None)
    return namespace(x).take_along_axis(x[tuple(reach)], _checked(x, axis, indices), axis)


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    dims = range(indices.shape[-1])
    index = (*batch, *(_checked(x, batch_dims + at, indices[..., at]) for at in dims))
    return x[index] if namespace(x) is np else x.at[index].get(mode="fill")


@op("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    index: list[Any] = list(jnp.indices(indices.shape, sparse=True))
    index[axis] = _checked(x, axis, indices, writes=True)
    return _scatter(x, tuple(index), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    by_dim = (_checked(x, at, indices[..., at], writes=True) for at in range(indices.shape[-1]))
    index = jnp.zeros(indices.shape[:-1], int), *by_dim
    return _scatter(x[None], index, updates, reduction)[0]  # The new dim serves empty indices.


def _scatter(x: Array, index: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    scattered: Array = getattr(x.at[index], method)(updates)
    return scattered


@op("OneHot")
def one_hot(indices: Array, depth: Static, values: Array, *, axis: int = -1) -> Array:
    count, indices = int(depth.item()), indices.astype(int)
    is_hot = jnp.where(indices < 0, indices + count, indices)[..., None] == jnp.arange(count)
    return jnp.moveaxis(jnp.where(is_hot, values[1], values[0]), -1, axis)


@op("TopK")
def top_k(
    x: Array, k: Static, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1
) -> tuple[Array, Array]:
    order = jnp.argsort(x, axis, stable=True, descending=bool(largest))
    indices = lax.slice_in_dim(order, 0, k.item(), axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices


@op("NonZero")
def non_zero(x: Static) -> Tensor:
    return np.argwhere(x).T


@op("Compress")
def compress(x: Tensor, condition: Static, *, axis: int | None = None) -> Tensor:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    return namespace(x).take(x, _checked(x, axis, np.flatnonzero(condition)), axis)
