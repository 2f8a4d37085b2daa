"""A mesh of devices, and putting a model on it."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding

from burnjax.core import InputError, Module
from burnjax.core.devices import Device, to_numpy
from burnjax.core.flatten import FlatModule
from burnjax.core.sharding import AXES, DATA_AXIS, mesh_sharding, put_shards, with_auto_axes
from burnjax.nn import partition_specs

M = TypeVar("M", bound=Module)
MeshLike = Mapping[str, int] | Mesh


def make_cpu_devices(count: int | str | None) -> None:
    """Have the CPU appear as `count` devices, which JAX allows only before its first use."""
    has_asked = jax.config.jax_num_cpu_devices > 0
    if isinstance(count, int) and count > 1 and not has_asked:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def chosen_devices(count: int | str | None, asker: str = "devices is") -> list[Device]:
    """Return the first `count` devices of each process, in the order of the processes."""
    by_process = [jax.local_devices(process) for process in range(jax.process_count())]
    present = min(map(len, by_process))
    wanted = present if count == "all" else int(count or 1)
    if wanted > present:
        advice = "Ask for fewer"
        if jax.default_backend() == "cpu":
            advice += f", or set JAX_NUM_CPU_DEVICES={wanted} before Python starts"
        raise InputError(f"{asker} {wanted}, but JAX has only {present} here. {advice}.")
    return [device for devices in by_process for device in devices[:wanted]]


def make_mesh(sizes: MeshLike) -> Mesh:
    """The tensor axis is innermost, so that its traffic stays within a host if it can."""
    if isinstance(sizes, Mesh):
        return sizes
    if not isinstance(sizes, Mapping) or not all(
        name in AXES and isinstance(size, int) and size > 0 for name, size in sizes.items()
    ):
        raise InputError(
            f"Got the mesh {sizes!r}, but expected sizes of the axes {', '.join(AXES)}, as in "
            "{'fsdp': 4, 'tensor': 2}."
        )
    make_cpu_devices(total := math.prod(sizes.values()))
    if total % (processes := jax.process_count()):
        raise InputError(
            f"The mesh {dict(sizes)} has {total} devices, which {processes} processes cannot "
            "share evenly. Its sizes count the devices of all processes."
        )
    devices = chosen_devices(total // processes, "The devices that the mesh needs of a process are")
    shape = {name: sizes[name] for name in AXES if sizes.get(name, 1) > 1} or {DATA_AXIS: 1}
    return Mesh(np.reshape(devices, [*shape.values()]), tuple(shape), (AxisType.Auto,) * len(shape))


def shard(model: M, mesh: MeshLike) -> M:
    """Return the model on a mesh, split as `nn.partition_specs` says. Each process calls this.

    Args:
        model: It may come from `jax.eval_shape`, for `store.load` to fill shard by shard.
        mesh: The sizes of the axes `data`, `fsdp` and `tensor`, or a `jax.sharding.Mesh`.

    >>> train.shard(nn.LinearConfig(4, 2).init(key), {"fsdp": 1}).weight.value.sharding.num_devices
    1
    """
    mesh, flat = make_mesh(mesh), FlatModule(model)
    specs = partition_specs(model, mesh.shape)
    return flat.with_arrays(
        {x.id: put(x.array, NamedSharding(mesh, specs[x.id])) for x in flat.leaves}
    )


def init_sharded(init: Callable[[Array], M], key: Array, mesh: MeshLike) -> M:
    """Return `shard(init(key), mesh)`, of which each device draws only its own part.

    >>> train.init_sharded(nn.LinearConfig(4, 2).init, key, {"fsdp": 1}).weight.value.shape
    (4, 2)
    """
    mesh = make_mesh(mesh)
    shapes = shard(jax.eval_shape(init, key), with_auto_axes(mesh))
    with jax.set_mesh(None):
        model: M = jax.jit(init, out_shardings=jax.tree.map(lambda x: x.sharding, shapes))(key)
    return shard(model, mesh)


def put(array: Any, sharding: Any) -> Any:
    """An array that is on no mesh must be the same in each process."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    if sharding is None or sharding.is_fully_addressable or mesh_sharding(array):
        return jax.device_put(array, sharding)
    return put_shards(to_numpy(array), sharding)


def mesh_of_model(model: Module) -> Mesh | None:
    """Return the mesh that its arrays lie on, if any does."""
    meshes: set[Any] = {x.mesh for x in map(mesh_sharding, jax.tree.leaves(model)) if x}
    if len(meshes) > 1:
        raise InputError(
            f"The model's arrays lie on {len(meshes)} meshes, but expected one. Put them all on "
            "one, as train.shard does."
        )
    return next(iter(meshes), None)
