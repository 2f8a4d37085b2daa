"""Products of a few rows with 8- or 4-bit weights, which read each weight once."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from burnjax.core import Backend
from burnjax.ops.backends.xla.cuda.launch import (
    blocks,
    can_run,
    dot_precision,
    launch,
    power_of_two,
)
from burnjax.ops.backends.xla.partitioning import Split
from burnjax.ops.base.kernels.kernel import block_size

SPLIT = Split(("r.", "h..", "h."), "rh")
_MAX_ROWS, _TILE_BYTES, _EXAMPLE_OUTPUTS = 64, 128, 100
_MANY_OUTPUTS = 2**13  # With fewer, a larger tile would leave some of the card without a program.


@dataclasses.dataclass(frozen=True)
class Constants:
    """What the kernel is compiled for."""

    rows: int  # In a tile, as are the next two.
    outputs: int
    tile_bytes: int
    bits: int
    blocks: int  # For each output.
    block_bytes: int
    row_bytes: int
    precision: str


def supports(x: Array, data: Array, scale: Array) -> bool:
    if not can_run(x, scale):
        return False
    return data.shape[1] == 1 or _TILE_BYTES % data.shape[2] == 0


def is_faster(x: Array, data: Array, scale: Array) -> bool:
    """For more rows, writing the weights out as floats costs little beside the product."""
    return len(x) <= _MAX_ROWS


def matmul(backend: Backend, x: Array, data: Array, scale: Array) -> Array:
    outputs, count, block_bytes = data.shape
    tile_bytes = power_of_two(min(count * block_bytes, block_size(backend, _TILE_BYTES)))
    constants = Constants(
        rows=power_of_two(min(len(x), block_size(backend, _MAX_ROWS))),
        outputs=64 if outputs >= _MANY_OUTPUTS else 16,
        tile_bytes=tile_bytes if count == 1 else max(tile_bytes, block_bytes),
        bits=8 if data.dtype == jnp.int8 else 4,
        blocks=count,
        block_bytes=block_bytes,
        row_bytes=count * block_bytes,
        precision=dot_precision(x),
    )
    return launch(
        "quantized.matmul",
        (blocks(outputs, constants.outputs), blocks(len(x), constants.rows)),
        {"x": x, "data": data, "scales": scale, "rows": len(x), "outputs": outputs, "C": constants},
        {"y": ShapeDtypeStruct((len(x), outputs), x.dtype)},
        warps=8 if constants.rows == _MAX_ROWS else 4,
        stages=4 if x.dtype.itemsize == 2 and constants.rows <= 32 else 2,
    )["y"]


def example(key: Array, x: Array, data: Array, scale: Array) -> tuple[Array, Array, Array]:
    keys, rows = (
        jax.random.split(key, 3),
        1 if len(x) == 1 else power_of_two(min(len(x), _MAX_ROWS)) - 1,
    )
    outputs = _EXAMPLE_OUTPUTS + _MANY_OUTPUTS * (len(data) >= _MANY_OUTPUTS)
    return (
        jax.random.normal(keys[0], (rows, x.shape[1]), x.dtype),
        jax.random.bits(keys[1], (outputs, *data.shape[1:]), jnp.uint8).view(data.dtype),
        jax.random.normal(keys[2], (outputs, scale.shape[1]), scale.dtype) / 128,
    )
