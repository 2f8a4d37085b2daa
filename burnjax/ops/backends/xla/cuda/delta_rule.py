"""The gated delta rule's loop over chunks. In XLA, each chunk would take several launches."""

import dataclasses
from typing import Any

import jax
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
from burnjax.ops.base.kernels.delta_rule import Recurrence
from burnjax.ops.base.kernels.kernel import block_size

SPLIT = Split((Recurrence._make(["rh..", *[".rh.."] * 6]),), (".rh..", ".rh..", "rh.."))
_MAX_KEY, _COLUMNS = 128, 32


@dataclasses.dataclass(frozen=True)
class Constants:
    """What the kernel is compiled for."""

    steps: int  # In a chunk.
    d_key: int
    d_value: int
    tile_steps: int
    tile_key: int
    tile_value: int
    reverse: bool
    precision: str


def supports(recurrence: Recurrence) -> bool:
    return can_run(*jax.tree.leaves(recurrence)) and recurrence.read.shape[4] <= _MAX_KEY


def is_faster(recurrence: Recurrence) -> bool:
    """One chunk, as in decoding, needs no loop."""
    return len(recurrence.offset) > 1


def run(backend: Backend, recurrence: Recurrence) -> tuple[Array, Array, Array]:
    arrays, first, offset = recurrence._asdict(), recurrence.first, recurrence.offset
    reverse = arrays.pop("reverse").value
    (chunks, batch, heads, steps, d_value), d_key = offset.shape, first.shape[2]
    columns = power_of_two(min(d_value, block_size(backend, _COLUMNS)))
    tiles = power_of_two(steps), power_of_two(d_key), columns
    constants = Constants(steps, d_key, d_value, *tiles, reverse, dot_precision(first))
    shapes = {"states": (chunks, *first.shape), "updates": offset.shape, "last": first.shape}
    results = launch(
        "delta_rule.recurrence",
        (batch * heads, blocks(d_value, columns)),
        arrays | {"chunks": chunks, "C": constants},
        {name: ShapeDtypeStruct(shape, first.dtype) for name, shape in shapes.items()},
        warps=8,
        stages=1,
    )
    return results["states"], results["updates"], results["last"]


def example(key: Array, recurrence: Recurrence) -> tuple[Recurrence]:
    """Three chunks, for one row of two heads."""
    keys, d_key = iter(jax.random.split(key, 6)), recurrence.first.shape[2]

    def draw(x: Array) -> Any:
        shape = (3, 1, 2)[5 - x.ndim :] + x.shape[-2:]
        return jax.random.normal(next(keys), shape, x.dtype) * d_key**-0.5

    return (jax.tree.map(draw, recurrence),)
