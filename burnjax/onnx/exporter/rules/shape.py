"""JAX's primitives that move values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.onnx.exporter.builder import Value
from burnjax.onnx.exporter.converter import PRIMITIVE_RULES, Converter, rule
from burnjax.onnx.exporter.rules.elementwise import expanded

Sizes = tuple[Any, ...]

_MAX_INDEX = 2**63 - 1


@rule(PRIMITIVE_RULES, "copy", "copy_p", "stop_gradient", "optimization_barrier", "name")
@rule(PRIMITIVE_RULES, "device_put", "sharding_constraint", "layout_constraint", "pvary")
def identity(g: Converter, *inputs: Value, **_: Any) -> Any:
    return inputs


@rule(PRIMITIVE_RULES, "dim_as_value")
def dim_as_value(g: Converter, *, dim: Any) -> Value:
    return g.cast(g.scalar(dim), g.result.dtype)


@rule(PRIMITIVE_RULES, "iota")
def iota(g: Converter, *, dtype: Any, shape: Sizes, dimension: int, **_: Any) -> Value:
    line = g.cast(g("Range", g.scalar(0), g.scalar(shape[dimension]), g.scalar(1)), dtype)
    line = g.typed(line, [shape[dimension]], dtype)
    return broadcast_in_dim(g, line, shape=shape, broadcast_dimensions=(dimension,))


@rule(PRIMITIVE_RULES, "broadcast_in_dim")
def broadcast_in_dim(
    g: Converter, x: Value, *, shape: Sizes, broadcast_dimensions: Sizes, **_: Any
) -> Value:
    small = x.unexpanded or x
    sizes = dict(zip(broadcast_dimensions[x.ndim - small.ndim :], small.shape, strict=True))
    aligned = tuple(sizes.get(dim, 1) for dim in range(len(shape)))
    if not small.ndim and aligned != tuple(shape):
        return expanded(g, small, tuple(shape))
    return expanded(g, g.typed(g.reshape(small, aligned), aligned, x.dtype), tuple(shape))


@rule(PRIMITIVE_RULES, "reshape", "squeeze")
def reshape(g: Converter, x: Value, *, new_sizes: Any = None, dimensions: Any, **_: Any) -> Value:
    if new_sizes is not None and dimensions is not None:
        x = g.transpose(x, dimensions)
    return g.reshape(x, g.result.shape)


@rule(PRIMITIVE_RULES, "transpose")
def transpose(g: Converter, x: Value, *, permutation: Sizes) -> Value:
    return g.transpose(x, permutation)


@rule(PRIMITIVE_RULES, "concatenate")
def concatenate(g: Converter, *inputs: Value, dimension: int) -> Value:
    return g("Concat", *inputs, axis=int(dimension))


@rule(PRIMITIVE_RULES, "stack")
def stack(g: Converter, *inputs: Value, axis: int) -> Value:
    return g("Concat", *(g("Unsqueeze", x, g.ints([axis])) for x in inputs), axis=int(axis))


@rule(PRIMITIVE_RULES, "split")
def split(g: Converter, x: Value, *, sizes: Sizes, axis: int) -> list[Value]:
    return g.nodes("Split", len(sizes), x, g.ints(sizes), axis=int(axis))


@rule(PRIMITIVE_RULES, "unstack")
def unstack(g: Converter, x: Value, *, axis: int) -> list[Value]:
    return [g("Gather", x, g.scalar(at), axis=int(axis)) for at in range(x.shape[axis])]


@rule(PRIMITIVE_RULES, "tile")
def tile(g: Converter, x: Value, *, reps: Sizes) -> Value:
    return g("Tile", x, g.ints(reps))


@rule(PRIMITIVE_RULES, "rev")
def reverse(g: Converter, x: Value, *, dimensions: Sizes) -> Value:
    back, end = (g.ints([value] * len(dimensions)) for value in (-1, -_MAX_INDEX))
    return g("Slice", x, back, end, g.ints(dimensions), back) if dimensions else x


@rule(PRIMITIVE_RULES, "slice")
def slice_(
    g: Converter, x: Value, *, start_indices: Sizes, limit_indices: Sizes, strides: Sizes | None
) -> Value:
    each = zip(start_indices, limit_indices, range(x.ndim), strides or [1] * x.ndim, strict=True)
    cuts = [cut for cut in each if cut != (0, x.shape[cut[2]], cut[2], 1)]
    return g("Slice", x, *map(g.ints, zip(*cuts, strict=True))) if cuts else x


@rule(PRIMITIVE_RULES, "dynamic_slice")
def dynamic_slice(g: Converter, x: Value, *starts: Value, slice_sizes: Sizes) -> Value:
    if not starts:
        return x
    first = g("Concat", *(g.reshape(g.cast(at, np.int64), [1]) for at in starts), axis=0)
    room = g.ints(whole - size for whole, size in zip(x.shape, slice_sizes, strict=True))
    first = g("Max", g("Min", first, room), g.ints([0]))
    return g("Slice", x, first, g("Add", first, g.ints(slice_sizes)))


@rule(PRIMITIVE_RULES, "dynamic_update_slice")
def dynamic_update_slice(g: Converter, x: Value, update: Value, *starts: Value) -> Value:
    def cells(*starts: Array) -> Array:
        each = enumerate(zip(starts, x.shape, update.shape, strict=True))
        along = [
            lax.broadcasted_iota(start.dtype, update.shape, dim) + start.clip(0, whole - size)
            for dim, (start, whole, size) in each
        ]
        return jnp.stack(along, -1)

    return (
        g("ScatterND", x, g.cast(g.inline(cells, *starts)[0], np.int64), update)
        if starts
        else update
    )


@rule(PRIMITIVE_RULES, "pad")
def pad(g: Converter, x: Value, fill: Value, *, padding_config: Any) -> Value:
    shape, before, after = list(x.shape), [], []
    for dim, (low, high, gaps) in enumerate(padding_config):
        before.append(low)
        after.append(high - gaps if shape[dim] != 0 else high)
        if gaps:  # Each value gets a dim of its own, which is padded.
            ends = [gaps * (at == len(shape) + dim + 2) for at in range(2 * len(shape) + 2)]
            x = g("Pad", g("Unsqueeze", x, g.ints([dim + 1])), g.ints(ends), fill)
            shape[dim] *= gaps + 1
            x = g.reshape(x, shape)
    return g("Pad", x, g.ints([*before, *after]), fill) if shape else x
