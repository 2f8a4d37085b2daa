"""Grouped matrix products as one batched product, over tiles of rows that each lie in one group.

`lax.ragged_dot` multiplies every row by every matrix, on a CPU and on a GPU. A tile here is about a
mean group, so this takes at most twice the arithmetic that is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.base.kernels.grouped import group_bounds
from burnjax.ops.base.kernels.kernel import block_size
from burnjax.ops.base.kernels.quantized import dequantized


class Tiles(NamedTuple):
    """For each tile. The rows of no group, and the empty tiles, come last as one more group."""

    group: Array
    start: Array
    end: Array


def tiles_of(sizes: Array, rows: int, size: int) -> Tiles:
    """Cut the groups into tiles of up to `size` rows. Their count suits any `sizes`."""
    starts, ends = group_bounds(sizes, rows)
    counts = (ends - starts + size - 1) // size
    first = counts.cumsum() - counts
    tile = jnp.arange(min(rows, (rows + len(starts) * (size - 1)) // size), dtype=sizes.dtype)
    group = (tile[:, None] >= first[None, 1:]).sum(1, sizes.dtype)
    start = starts[group] + (tile - first[group]) * size
    return Tiles(group, jnp.minimum(start, rows), jnp.minimum(start + size, ends[group]))


class _Tiling:
    def __init__(self, backend: Backend, sizes: Array, rows: int) -> None:
        self._rows, self._groups = rows, len(sizes)
        self._size = block_size(backend, -(-rows // len(sizes)))
        self.tiles = tiles_of(sizes, rows, self._size)

    def tiled(self, x: Array) -> Array:
        """`[tiles, size, width]`, filled up with zeros."""
        group, start, end = (each[:, None] for each in self.tiles)
        row = start + jnp.arange(self._size)
        is_real = (row < end) & (group < self._groups)
        return jnp.where(is_real[..., None], jnp.take(x, row, 0, mode="clip"), 0)

    def of_each(self, weight: Array) -> Array:
        return jnp.take(weight, self.tiles.group, 0, mode="clip")

    def untiled(self, y: Array) -> Array:
        row = jnp.arange(self._rows)
        tile = (row[:, None] >= self.tiles.end).sum(1)
        has_group = self.tiles.group[tile] < self._groups
        return jnp.where(has_group[:, None], y[tile, row - self.tiles.start[tile]], 0)


def supports(*arrays: Array) -> bool:
    return is_static(*arrays)


def matmul(
    backend: Backend, x: Array, weight: Array, sizes: Array, is_transposed: bool = False
) -> Array:
    tiling, matrix = _Tiling(backend, sizes, len(x)), "nk" if is_transposed else "kn"
    y = jnp.einsum(f"tmk,t{matrix}->tmn", tiling.tiled(x), tiling.of_each(weight))
    return tiling.untiled(y)


def matmul_nt(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    return matmul(backend, x, weight, sizes, is_transposed=True)


def matmul_tn(backend: Backend, x: Array, y: Array, sizes: Array) -> Array:
    tiling, wide = _Tiling(backend, sizes, len(x)), jnp.promote_types(x.dtype, jnp.float32)
    parts = jnp.einsum("tmk,tmn->tkn", *map(tiling.tiled, (x, y)), preferred_element_type=wide)
    sums = jax.ops.segment_sum(parts, tiling.tiles.group, len(sizes), indices_are_sorted=True)
    return sums.astype(x.dtype)


def is_quantized_faster(x: Array, data: Array, scale: Array, sizes: Array) -> bool:
    """As in decoding, where most groups are empty, and their weights need not become floats."""
    return len(x) < len(sizes)


def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array, sizes: Array) -> Array:
    tiling = _Tiling(backend, sizes, len(x))
    weights = dequantized(tiling.of_each(data), tiling.of_each(scale))
    return tiling.untiled(jnp.einsum("tmk,tnk->tmn", tiling.tiled(x), weights))
