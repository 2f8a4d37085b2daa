"""Grouped matrix products, which read the rows and the matrices where they lie."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.cuda.launch import (
    blocks,
    can_run,
    dot_precision,
    launch,
    power_of_two,
)
from burnjax.ops.backends.xla.group_tiles import tiles_of
from burnjax.ops.base.kernels.grouped import group_bounds
from burnjax.ops.base.kernels.kernel import block_size

_SIDE, _DEPTH_BYTES, _UNIT = 128, 128, 8
_FEW_ROWS = 32  # Such a product has few tiles of rows, so it needs more of columns.


@dataclasses.dataclass(frozen=True)
class Constants:
    """What a kernel is compiled for."""

    rows: int  # In a tile of the result, as are the columns.
    columns: int
    depth: int  # In a step of the sum.
    unit: int  # Divides both sides of a matrix.
    is_transposed: bool
    precision: str


def supports(x: Array, other: Array, sizes: Array) -> bool:
    """Offsets within one matrix have 32 bits."""
    return is_static(sizes) and can_run(x, other) and math.prod(other.shape[1:]) < 2**31


def _constants(
    backend: Backend, x: Array, rows: int, width: int, is_transposed: bool = False
) -> Constants:
    precision, unit = dot_precision(x), math.gcd(x.shape[1], width, _UNIT)
    # Without vectors, or without the tensor cores, a large tile would spill registers.
    side = _SIDE if precision == "tf32" and unit == _UNIT else _SIDE // 2
    rows = power_of_two(min(rows, side))
    tile = rows, side if rows > _FEW_ROWS else _SIDE // 2, _DEPTH_BYTES // x.dtype.itemsize
    rows, columns, depth = (power_of_two(block_size(backend, size)) for size in tile)
    return Constants(rows, columns, depth, unit, is_transposed, precision)


def _sides(constants: Constants, **sides: int) -> dict[str, Any]:
    return {name: size // constants.unit for name, size in sides.items()} | {"C": constants}


def _launch(name: str, programs: int, arguments: dict[str, Any], y: ShapeDtypeStruct) -> Array:
    warps = 8 if arguments["C"].rows == _SIDE or arguments["C"].unit < _UNIT else 4
    return launch(f"grouped.{name}", (programs,), arguments, {"y": y}, warps=warps, stages=3)["y"]


def matmul(
    backend: Backend, x: Array, weight: Array, sizes: Array, is_transposed: bool = False
) -> Array:
    (rows, depth), width = x.shape, weight.shape[1 if is_transposed else 2]
    constants = _constants(backend, x, blocks(rows, len(sizes)), width, is_transposed)
    tiles = jnp.stack(tiles_of(sizes, rows, constants.rows), 1)
    arguments = {"x": x, "weight": weight, "tiles": tiles, "groups": len(sizes)}
    return _launch(
        "matmul",
        len(tiles) * blocks(width, constants.columns),
        arguments | _sides(constants, depth=depth, width=width),
        ShapeDtypeStruct((rows, width), x.dtype),
    )


def matmul_nt(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    return matmul(backend, x, weight, sizes, is_transposed=True)


def matmul_tn(backend: Backend, x: Array, y: Array, sizes: Array) -> Array:
    (rows, height), width = x.shape, y.shape[1]
    constants = _constants(backend, x, height, width)
    arguments = {"left": x, "right": y, "starts": group_bounds(sizes, rows)[0]}
    return _launch(
        "matmul_tn",
        len(sizes) * blocks(height, constants.rows) * blocks(width, constants.columns),
        arguments | _sides(constants, height=height, width=width),
        ShapeDtypeStruct((len(sizes), height, width), x.dtype),
    )


def example(key: Array, x: Array, other: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """Each size keeps its remainder, and the mean group its tile."""

    def small(size: int) -> int:
        return min(size, 2 * _SIDE + _UNIT + size % _UNIT)

    groups, keys = min(len(sizes), 5), jax.random.split(key, 3)
    rows = groups * power_of_two(min(blocks(len(x), len(sizes)), _SIDE))
    shape = (groups if other.ndim == 3 else rows, *map(small, other.shape[1:]))
    # Uneven groups, of which the first is empty if there are more. The last rows have none.
    shares = jax.random.uniform(keys[2], (groups,)).at[0].multiply(groups == 1)
    return (
        jax.random.normal(keys[0], (rows, small(x.shape[1])), x.dtype),
        jax.random.normal(keys[1], shape, other.dtype) / math.sqrt(_SIDE),
        (shares / shares.sum() * (rows - 1)).astype(sizes.dtype),
    )
