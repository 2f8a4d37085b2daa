"""Running a kernel on a few rows of the batch at a time, so that its work stays in the cache."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

BLOCK_BYTES = 2 * 2**20


def over_blocks(
    kernel: Callable[..., Array],
    batched: Sequence[Array],
    shared: Sequence[Array] = (),
    *,
    bytes_per_row: int,
    add: bool = False,
) -> Array:
    """Call `kernel(*blocks, *shared)` on blocks of rows, and join the results or `add` them.

    The last block may be filled up with rows of zeros, which must add nothing to a sum.
    """
    mesh = jax.typeof(batched[0]).sharding.mesh
    axes = _axes_for_batch(mesh, len(batched[0]))

    def run(batched: Sequence[Array], shared: Sequence[Array]) -> Array:
        result = _loop(kernel, batched, shared, max(BLOCK_BYTES // bytes_per_row, 1), add)
        return lax.psum(result, axes) if add and axes else result

    if not axes:
        return run(batched, shared)
    # XLA would gather a sharded batch to loop over it, so each shard runs its own loop.
    rows, whole = PartitionSpec(axes), PartitionSpec()
    sharded: Array = jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(rows, whole),
        out_specs=whole if add else rows,
        axis_names=set(axes),
    )(batched, shared)
    return sharded


def _axes_for_batch(mesh: jax.sharding.AbstractMesh, rows: int) -> tuple[str, ...]:
    """Choose mesh axes to split the rows over. Any choice is correct; a mismatch only reshards."""
    axes: list[str] = []
    for name, size, sort in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True):
        if sort == AxisType.Auto and size > 1 and rows % size == 0:
            axes.append(name)
            rows //= size
    return tuple(axes)


def _loop(
    kernel: Callable[..., Array],
    batched: Sequence[Array],
    shared: Sequence[Array],
    most_rows: int,
    add: bool,
) -> Array:
    rows = len(batched[0])
    if rows <= most_rows:
        return kernel(*batched, *shared)
    size = _block_size(rows, most_rows)
    blocks = [_split(array, size) for array in batched]
    if not add:
        return lax.collapse(lax.map(lambda block: kernel(*block, *shared), blocks), 0, 2)[:rows]
    result = jax.eval_shape(kernel, *(array[0] for array in blocks), *shared)
    # zeros_like, so that the sum varies over the same mesh axes as its terms.
    zeros = jnp.zeros_like(batched[0], result.dtype, result.shape)
    return lax.scan(lambda total, block: (total + kernel(*block, *shared), None), zeros, blocks)[0]


def _block_size(rows: int, most_rows: int) -> int:
    """Prefer a divisor of `rows`, since filling up the last block copies the whole batch."""
    divisors = (size for size in range(most_rows, most_rows // 2, -1) if rows % size == 0)
    return next(divisors, math.ceil(rows / math.ceil(rows / most_rows)))


def _split(array: Array, size: int) -> Array:
    filled = jnp.pad(array, [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1))
    return filled.reshape(len(filled) // size, size, *array.shape[1:])
