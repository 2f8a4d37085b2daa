"""JAX's gather, scatter and sort."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.dtypes import is_float
from burnjax.onnx.exporter.builder import UnsupportedError, Value
from burnjax.onnx.exporter.converter import PRIMITIVE_RULES, Converter, rule

_Mode = lax.GatherScatterMode
_SCATTERS = {"": "none", "-add": "add", "-mul": "mul", "-min": "min", "-max": "max"}


def _widened(indices: Array) -> Array:
    """Narrowed to 32 bits, an index that is out of range might wrap into it."""
    return indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)


def _cells(
    indices: Array, numbers: Any, operand: Any, sizes: Any, result: Any
) -> tuple[Array, Array]:
    """For each value that a gather reads, return its flat position, and if its slice is inside."""
    rank, strides = len(result), [math.prod(operand[dim + 1 :]) for dim in range(len(operand))]
    batch_dims = [dim for dim in range(rank) if dim not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    counted = (  # The operand's dims that follow a dim of the result.
        *zip(
            (x for x in range(len(operand)) if x not in dropped), numbers.offset_dims, strict=True
        ),
        *zip(
            numbers.operand_batching_dims,
            (batch_dims[x] for x in numbers.start_indices_batching_dims),
            strict=True,
        ),
    )
    cells, is_inside = jnp.zeros(result, jnp.int32), jnp.array(True)
    for dim, along in counted:
        cells += lax.broadcasted_iota(jnp.int32, result, along) * strides[dim]
    for at, dim in enumerate(numbers.start_index_map):
        start = lax.expand_dims(_widened(indices[..., at]), numbers.offset_dims)
        clipped = start.clip(0, operand[dim] - sizes[dim])
        cells, is_inside = (
            cells + clipped.astype(jnp.int32) * strides[dim],
            is_inside & (start == clipped),
        )
    return cells, is_inside


@rule(PRIMITIVE_RULES, "gather")
def gather(
    g: Converter,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Value:
    numbers, result = dimension_numbers, g.result
    axis, rank = (*numbers.start_index_map, 0)[0], indices.ndim - 1
    is_take = (
        tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (axis,)
        and not numbers.operand_batching_dims
        and tuple(slice_sizes) == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        and tuple(numbers.offset_dims) == (*range(axis), *range(axis + rank, len(result.shape)))
    )

    def rows(indices: Array) -> tuple[Array, Array]:
        wanted = _widened(lax.squeeze(indices, [rank]))
        clipped = wanted.clip(0, x.shape[axis] - 1)
        return clipped, lax.expand_dims(wanted == clipped, numbers.offset_dims)

    if is_take:
        positions, is_inside = g.inline(rows, indices)
        y = g("Gather", x, positions, axis=int(axis))
    else:
        positions, is_inside = g.inline(
            lambda indices: _cells(indices, numbers, x.shape, slice_sizes, result.shape), indices
        )
        y = g("Gather", g("Reshape", x, g.ints([-1])), positions)
    if mode != _Mode.FILL_OR_DROP:
        return y
    fill = g.constant(fill_value, x.dtype)
    return g.inline(jnp.where, is_inside, g.typed(y, result.shape, x.dtype), fill)[0]


def _scatter(
    g: Converter,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    reduction: str,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Value:
    if reduction == "none" and update_jaxpr is not None and update_jaxpr.eqns:
        raise UnsupportedError("a scatter that applies a function")
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)  # The fields correspond.
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = iter(updates.shape[dim] for dim in numbers.offset_dims)
    sizes = [1 if dim in dropped else next(windows) for dim in range(x.ndim)]
    size = math.prod(x.shape)

    def flattened(x: Array, indices: Array, updates: Array) -> tuple[Array, Array, Array]:
        """What is out of range goes to one more cell, which is then cut off."""
        cells, is_inside = _cells(indices, numbers, x.shape, sizes, updates.shape)
        cells = cells if mode == _Mode.CLIP else jnp.where(is_inside, cells, size)
        return jnp.concatenate([x.ravel(), jnp.zeros(1, x.dtype)]), cells.ravel(), updates.ravel()

    y = g("ScatterElements", *g.inline(flattened, x, indices, updates), reduction=reduction)
    return g.reshape(g("Slice", y, g.ints([0]), g.ints([-1])), x.shape)


for _suffix, _reduction in _SCATTERS.items():
    for _name in (f"scatter{_suffix}", f"scatter{_suffix}".replace("-", "_")):
        PRIMITIVE_RULES[_name] = functools.partial(_scatter, reduction=_reduction)


def _order(g: Converter, x: Value, count: Any, axis: int, largest: bool) -> Value:
    """TopK is stable. It has no place for NaN, which JAX takes as the largest."""
    if is_float(x):
        key = g("Where", g("IsNaN", x), g.constant(np.inf, x.dtype), x)
    else:
        key = g.cast(x, np.int64)
    return g.nodes("TopK", 2, key, g.ints([count]), axis=int(axis), largest=int(largest))[1]


@rule(PRIMITIVE_RULES, "sort")
def sort(g: Converter, *inputs: Value, dimension: int, num_keys: int, **_: Any) -> list[Value]:
    results = list(inputs)
    for at in reversed(range(num_keys)):
        key = g.typed(results[at], inputs[at].shape, inputs[at].dtype)
        order = _order(g, key, key.shape[dimension], dimension, largest=False)
        results = [g("GatherElements", x, order, axis=int(dimension)) for x in results]
    return results


@rule(PRIMITIVE_RULES, "top_k")
def top_k(g: Converter, x: Value, *, k: Any, axis: int = -1, **_: Any) -> list[Value]:
    order = _order(g, x, k, axis, largest=True)
    return [g("GatherElements", x, order, axis=int(axis)), g.cast(order, np.int32)]
