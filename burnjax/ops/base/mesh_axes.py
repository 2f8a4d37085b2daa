"""The mesh that traced arrays lie on, and running on its Explicit axes.

There, JAX wants to be told the sharding of each gather and of many products. So an op runs with
those axes made Auto, and XLA's partitioner decides.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from burnjax._utils.padding import marked_as_padded, padding_of
from burnjax.core.sharding import TENSOR_AXIS, axes_of

P = ParamSpec("P")
T = TypeVar("T")


def mesh_of(arrays: Any) -> jax.sharding.AbstractMesh:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    mesh: jax.sharding.AbstractMesh = max(meshes, key=lambda x: x.size)  # A constant is on none.
    return mesh


def axes_for_batch(mesh: jax.sharding.AbstractMesh, rows: int) -> tuple[str, ...]:
    """Choose mesh axes to split the rows over. Any choice is correct; a mismatch only reshards."""
    axes: list[str] = []
    for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True):
        if kind == AxisType.Auto and name != TENSOR_AXIS and size > 1 and rows % size == 0:
            axes.append(name)
            rows //= size
    return tuple(axes)


def tensor_shards(mesh: AbstractMesh) -> int:
    """Return the size of the tensor axis, unless a `shard_map` has split along it already."""
    return mesh.shape[TENSOR_AXIS] if TENSOR_AXIS in mesh.auto_axes else 1


def on_auto_axes(function: Callable[P, T]) -> Callable[P, T]:
    """Let a pure function of arrays take Explicit axes, which its results then have too."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Array)]
        meshes = (jax.typeof(x).sharding.mesh for x in arrays)
        context = jax.sharding.get_abstract_mesh()
        mesh = next((x for x in (context, *meshes) if x.explicit_axes), None)
        if mesh is None or not arrays:
            return function(*args, **kwargs)
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(auto):
            args, kwargs = _retyped((args, kwargs), auto, lambda _: PartitionSpec())
            results = function(*args, **kwargs)
        retyped: T = _retyped(results, mesh, functools.partial(_spec_like, arrays))
        return retyped

    return wrapped


def take_explicit_axes(package: dict[str, Any], but: Sequence[str]) -> None:
    """Wrap the exports among a package's `globals()` in `on_auto_axes`."""
    for name in set(package["__all__"]) - set(but):
        package[name] = wrapped = on_auto_axes(package[name])
        wrapped.__module__, wrapped.__qualname__ = package["__name__"], name  # For pickle.


def _retyped(tree: Any, mesh: AbstractMesh, spec_of: Callable[[Array], PartitionSpec]) -> Any:
    def retyped(x: Any) -> Any:
        if not isinstance(x, Array) or jax.typeof(x).sharding.mesh.empty:
            return x
        new, mask = jax.reshard(x, NamedSharding(mesh, spec_of(x))), padding_of(x)
        return new if mask is None else marked_as_padded(new, retyped(mask))

    return jax.tree.map(retyped, tree)


def _spec_like(inputs: Sequence[Array], result: Array) -> PartitionSpec:
    """A dim gets the axes of an input's dim of its size and place. The batch's dim goes first."""
    entries: list[Any] = [None] * result.ndim
    dims = [(dim, x, y) for x in inputs for dim, y in enumerate(jax.typeof(x).sharding.spec) if y]
    for dim, x, entry in sorted(dims, key=lambda each: each[0] > 0):
        for at in (dim + result.ndim - x.ndim, dim) if dim else (0,):
            is_free = not {*axes_of(entry)} & {name for y in entries for name in axes_of(y)}
            if is_free and 0 <= at < result.ndim and result.shape[at] == x.shape[dim]:
                entries[at] = entries[at] or entry
    return PartitionSpec(*entries)
