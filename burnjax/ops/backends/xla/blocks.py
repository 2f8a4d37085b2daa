"""Running a kernel on some rows of the batch at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from burnjax.core import Backend
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.kernels.kernel import block_size
from burnjax.ops.base.mesh_axes import axes_for_batch, mesh_of
from burnjax.ops.base.windows import pad_dim


def is_static(*arrays: Shaped) -> bool:
    """Symbolic and empty arrays take the plain path."""
    return all(isinstance(n, int) and n > 0 for x in arrays for n in x.shape)


def zero_like(x: Array) -> Array:
    """Under `shard_map` it varies as `x` does, so it may start a loop's sum."""
    return jnp.zeros_like(x, shape=())


def over_rows(
    backend: Backend,
    kernel: Callable[..., tuple[Any, Any]],
    batched: Sequence[Any],
    shared: Sequence[Any] = (),
    *,
    max_rows: int,
    prepare: Callable[..., Sequence[Any]] | None = None,
    zero_of: Callable[[Array], Array] = zero_like,
) -> tuple[Any, Any]:
    """Call `kernel(*blocks, *shared)`, and join and add up the `(rows, total)` that it returns.

    Either may be any tree. The last block may be filled up with rows of zeros, which must add
    nothing to the total. `prepare(zero, *shared)` may change what is shared, once. That zero
    is `zero_of(batched[0])`, which also starts the results.
    """
    mesh = mesh_of((batched, shared))
    axes = axes_for_batch(mesh, len(batched[0]))
    max_rows = block_size(backend, max(max_rows, 1))

    def run(batched: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, Any]:
        zero = zero_of(batched[0])
        shared = shared if prepare is None else prepare(zero, *shared)
        rows, total = _loop(kernel, batched, shared, zero, max_rows)
        return rows, lax.psum(total, axes) if axes else total

    if not axes:
        return run(batched, shared)
    # XLA would gather a sharded batch to loop over it, so each shard runs its own loop.
    specs = PartitionSpec(axes), PartitionSpec()
    sharded: tuple[Any, Any] = jax.shard_map(
        run, mesh=mesh, in_specs=specs, out_specs=specs, axis_names=set(axes)
    )(batched, shared)
    return sharded


def _loop(
    kernel: Callable[..., tuple[Any, Any]],
    batched: Sequence[Any],
    shared: Sequence[Any],
    zero: Array,
    max_rows: int,
) -> tuple[Any, Any]:
    count = len(batched[0])
    if count <= max_rows:
        return kernel(*batched, *shared)
    size, traced = _even_size(count, max_rows), jax.jit(kernel)  # So it is traced only once.
    filled = jax.tree.map(lambda x: pad_dim(x, 0, 0, 0, -count % size), batched)

    def run(start: Any) -> tuple[Any, Any]:
        blocks = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), filled)
        return traced(*blocks, *shared)  # type: ignore[no-any-return]

    def step(results: tuple[Any, Any], start: Array) -> tuple[Any, None]:
        def write(old: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(old, new, start, 0)

        rows, total = run(start)
        return (
            jax.tree.map(write, results[0], rows),
            jax.tree.map(jnp.add, results[1], total),
        ), None

    def zeros(like: Any, *leading: int) -> Array:
        return jnp.broadcast_to(zero.astype(like.dtype), (*leading, *like.shape[len(leading) :]))

    rows, total = jax.eval_shape(run, 0)
    empty = jax.tree.map(lambda x: zeros(x, len(filled[0])), rows), jax.tree.map(zeros, total)
    (rows, total), _ = lax.scan(step, empty, jnp.arange(0, count, size))
    return jax.tree.map(lambda x: x[:count], rows), total


def _even_size(rows: int, max_rows: int) -> int:
    """Prefer a divisor of `rows`, since filling up the last block copies the whole batch."""
    divisors = (size for size in range(max_rows, max_rows // 2, -1) if rows % size == 0)
    return next(divisors, math.ceil(rows / math.ceil(rows / max_rows)))
