"""Running a part of a model on each device's own rows, where XLA would gather them all."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from burnjax.core.scope import current_scope
from burnjax.ops.base.mesh_axes import axes_for_batch, mesh_of, on_auto_axes


def on_each_shard(function: Callable[..., Array], shared: Any, *batched: Array) -> Array:
    """Return `function(shared, *batched)`, which treats each row by itself and updates no State."""
    outer = current_scope()
    has_keys = outer is not None and outer.trace == get_opaque_trace_state()
    return _on_each_shard(function, outer.key if outer and has_keys else None, shared, batched)


@on_auto_axes
def _on_each_shard(
    function: Callable[..., Array], key: Array | None, shared: Any, batched: tuple[Array, ...]
) -> Array:
    mesh, outer = mesh_of((shared, batched)), current_scope()
    if not (axes := axes_for_batch(mesh, batched[0].shape[0])):
        return function(shared, *batched)

    def with_own_keys(key: Array | None, *args: Any) -> Array:
        if outer is None or key is None:
            return function(*args)
        with outer.branch().opened() as inner:
            inner.key = jax.random.fold_in(key, lax.axis_index(axes))
            result = function(*args)
        outer.draws = inner.draws
        return result

    rows = PartitionSpec(axes)
    specs = PartitionSpec(), PartitionSpec(), *[rows] * len(batched)
    result: Array = jax.shard_map(
        with_own_keys, mesh=mesh, in_specs=specs, out_specs=rows, axis_names=set(axes)
    )(key, shared, *batched)
    return result
