"""Arrays that are sharded over a mesh, perhaps of several processes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

DATA_AXIS, FSDP_AXIS, TENSOR_AXIS = AXES = "data", "fsdp", "tensor"


def mesh_sharding(x: Any) -> NamedSharding | None:
    """Return that of an array, or of a shape, if it lies on several devices."""
    sharding = None if isinstance(x, Tracer) else getattr(x, "sharding", None)
    is_on_mesh = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    return sharding if sharding and is_on_mesh and sharding.mesh.size > 1 else None


def is_spread(x: Any) -> bool:
    """Whether other processes hold a part of it that this one lacks."""
    is_concrete = isinstance(x, Array) and not isinstance(x, Tracer)
    return is_concrete and not (x.is_fully_addressable or x.is_fully_replicated)


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def yielding_on_auto_axes(generator: Callable[..., Iterator[T]]) -> Callable[..., Iterator[T]]:
    """Let a generator that calls jitted functions take arrays on Explicit axes."""

    def explicit(x: Any) -> Any:
        return found if (found := mesh_sharding(x)) and found.mesh.explicit_axes else None

    def on_auto(x: Any) -> Any:
        old = explicit(x)
        return jax.device_put(x, old.update(mesh=with_auto_axes(old.mesh))) if old else x

    @functools.wraps(generator)
    def wrapped(*args: Any) -> Iterator[T]:
        if not any(map(explicit, jax.tree.leaves(args))):
            yield from generator(*args)
            return
        items = generator(*jax.tree.map(on_auto, args))
        while True:
            with jax.set_mesh(None):
                if (item := next(items, None)) is None:
                    return
            yield item

    return wrapped


def axes_of(entry: Any) -> tuple[str, ...]:
    """Return the mesh axes in one dim's entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def trimmed_spec(entries: Iterable[Any]) -> PartitionSpec:
    """Without trailing Nones, as jit returns it, so that no step compiles twice."""
    kept = list(entries)
    while kept and not kept[-1]:
        kept.pop()
    return PartitionSpec(*kept)


def replicated(x: Any) -> Array:
    """Every process must call this."""
    whole: Array = _gather_to(x.sharding.update(spec=PartitionSpec()))(x)
    return whole


@functools.cache
def _gather_to(sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda x: x, out_shardings=sharding)


def put_shards(values: Any, sharding: Any, prepare: Callable[[Any], Any] = np.array) -> Array:
    """Read only this process's parts of `values`. `prepare` copies each."""
    return jax.make_array_from_callback(values.shape, sharding, lambda at: prepare(values[at]))


@contextlib.contextmanager
def writing_together(tree: Any) -> Iterator[bool]:
    """Yield whether this process writes `tree`. If it is spread, the others only help to gather."""
    is_shared = any(map(is_spread, jax.tree.leaves(tree)))
    yield not is_shared or jax.process_index() == 0
    if is_shared:
        multihost_utils.sync_global_devices("written")
