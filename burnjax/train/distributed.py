"""The devices and processes of a run, and where its arrays lie."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from numpy.typing import NDArray

from burnjax.core import InputError, Module
from burnjax.core.devices import Device, to_numpy
from burnjax.core.dtypes import as_plain
from burnjax.core.flatten import FlatModule
from burnjax.core.sharding import (
    DATA_AXIS,
    FSDP_AXIS,
    TENSOR_AXIS,
    axes_of,
    is_spread,
    mesh_sharding,
    replicated,
    trimmed_spec,
    with_auto_axes,
)
from burnjax.nn import partition_specs
from burnjax.nn._internal import partition_spec
from burnjax.train.mesh import chosen_devices, make_mesh, mesh_of_model, put
from burnjax.train.options import LearnerOptions
from burnjax.train.signals import Received

T = TypeVar("T")
Specs = Mapping[str, PartitionSpec]


def host() -> Device | None:
    """Where a whole model may lie that fits no accelerator, unless JAX_PLATFORMS rules it out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def mesh_for(options: LearnerOptions) -> Mesh:
    """`devices` and `sharding` are short for a mesh of one axis."""
    axis = FSDP_AXIS if options.sharding == "fsdp" else DATA_AXIS
    sizes: Any = options.mesh or {axis: len(chosen_devices(options.devices))}
    return make_mesh(sizes)


class DeviceMesh:
    """`replicated` and `by_row` are shardings. Without a mesh they are None, and JAX places arrays.

    `specs` has those of one model's arrays, by id.
    """

    def __init__(self, mesh: Mesh | None = None, specs: Specs | None = None) -> None:
        self.devices: list[Device] = [] if mesh is None else list(mesh.devices.flat)
        self.sizes = {} if mesh is None else {k: n for k, n in mesh.shape.items() if n > 1}
        self.mesh, self.specs = mesh, specs if specs and self.sizes else {}
        self.replicated: Any = make_single_device_sharding(self.devices[0]) if mesh else None
        self.by_row: Any = self.replicated
        split = {name for spec in self.specs.values() for x in spec for name in axes_of(x)}
        others = (split | {TENSOR_AXIS}) - {DATA_AXIS, FSDP_AXIS}
        row_axes = tuple(name for name in self.sizes if name not in others)
        if mesh is not None and self.sizes:
            self.replicated = NamedSharding(mesh, PartitionSpec())
            self.by_row = NamedSharding(mesh, PartitionSpec(row_axes or None))
        self.splits_weights = bool(split)
        self.row_shards = math.prod(self.sizes[name] for name in row_axes)
        self.processes = len({device.process_index for device in self.devices}) or 1
        self.own_devices = [x for x in self.devices if x.process_index == jax.process_index()]
        self.is_first = self.processes == 1 or jax.process_index() == 0

    @classmethod
    def declared(cls, mesh: Mesh | None, model: Module) -> Self:
        return cls(mesh, partition_specs(model, mesh.shape) if mesh and mesh.size > 1 else {})

    @classmethod
    def choose(cls, model: Module, options: LearnerOptions) -> Self:
        """A model that its user has sharded stays so."""
        own, asks = mesh_of_model(model), bool(options.mesh or options.devices)
        if own is None:
            if asks or jax.process_count() > 1:
                return cls.declared(mesh_for(options), model)
            devices = model.devices()
            return cls(Mesh(devices, (DATA_AXIS,)) if len(devices) == 1 else None)
        declared, leaves = partition_specs(model, own.shape), FlatModule(model).leaves
        given = {
            x.id: trimmed_spec(x.array.sharding.spec) for x in leaves if mesh_sharding(x.array)
        }
        kept = cls(with_auto_axes(own), declared | given)
        if not asks:
            return kept
        asked = cls.declared(mesh_for(options), model)
        if not any(spec and spec != declared[id] for id, spec in given.items()):
            return asked
        if kept.sizes != asked.sizes and (options.mesh or own.size != len(asked.devices)):
            raise InputError(
                f"The model is sharded by hand on the mesh {kept.sizes}, but the Learner was given "
                f"{asked.sizes or 'one device'}. To keep its shardings, leave out mesh and "
                "devices. To replace them, pass the model through train.shard."
            )
        return kept

    def in_context(self) -> contextlib.AbstractContextManager[None]:
        """Keep a mesh that the user has set, with Auto axes, if it is this one. Hide any other."""
        context = jax.sharding.get_mesh()
        is_own = not context.empty and with_auto_axes(context) == self.mesh
        return jax.set_mesh(self.mesh if is_own else None)

    def sharding_of(self, path: Any, array: Any) -> Any:
        """What an optimizer keeps under a weight's id is split as that weight is."""
        if not self.splits_weights:
            return self.replicated
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        ids = (".".join(names[start:]) for start in range(len(names)))
        spec = next((self.specs[id] for id in ids if id in self.specs), None)
        if spec is None or not self._fits(spec, array.shape):
            spec = partition_spec(array.shape, self.sizes)
        return self.replicated.update(spec=spec)

    def _fits(self, spec: PartitionSpec, shape: tuple[int, ...]) -> bool:
        counts = [math.prod(self.sizes.get(name, 1) for name in axes_of(x)) for x in spec]
        return len(counts) <= len(shape) and not np.any(np.mod(shape[: len(counts)], counts))

    def split(self, weights: T) -> T:
        """Under jit, do as `put_weights` does."""
        return self._constrained(weights, self.sharding_of)

    def gathered(self, tree: T) -> T:
        """Under jit, do as `replicate` does."""
        return self._constrained(tree, lambda *_: self.replicated)

    def gathered_along_fsdp(self, id: str, weight: Array) -> Array:
        """Under jit. Its transpose sums the gradient and shards it."""
        stored = self.specs.get(id, PartitionSpec())
        used = (tuple(name for name in axes_of(x) if name != FSDP_AXIS) or None for x in stored)
        for spec in (stored, PartitionSpec(*used)):
            weight = jax.lax.with_sharding_constraint(weight, self.replicated.update(spec=spec))
        return weight

    def _constrained(self, tree: T, sharding_of: Callable[[Any, Array], Any]) -> T:
        if not self.sizes:
            return tree
        shardings = jax.tree.map_with_path(sharding_of, tree)
        return cast(T, jax.lax.with_sharding_constraint(tree, shardings))

    def put_weights(self, tree: T) -> T:
        """Place a model, or arrays by their ids."""
        return cast(T, jax.tree.map_with_path(lambda at, x: put(x, self.sharding_of(at, x)), tree))

    def replicate(self, tree: T) -> T:
        return cast(T, jax.tree.map(lambda x: put(x, self.replicated), tree))

    def padded_size(self, rows: int) -> int:
        return rows + -rows % self.row_shards

    @functools.cached_property
    def _own_shards(self) -> NDArray[np.intp]:
        """The numbers of the batch's shards that this process holds. Others may hold them too."""
        if self.processes == 1:
            return np.arange(self.row_shards)
        spans = self.by_row.addressable_devices_indices_map((self.row_shards,)).values()
        return np.unique([span.start or 0 for (span,) in spans])

    def own_rows(self, size: int) -> NDArray[np.intp]:
        return np.arange(size).reshape(self.row_shards, -1)[self._own_shards].ravel()

    def put_rows(self, own: T) -> T:
        """Join each process's rows into one batch."""
        if self.processes == 1:
            return cast(T, jax.device_put(own, self.by_row))

        def joined(x: Any) -> Any:
            shape = len(x) // len(self._own_shards) * self.row_shards, *x.shape[1:]
            return jax.make_array_from_process_local_data(self.by_row, np.asarray(x), shape)

        return cast(T, jax.tree.map(joined, own))

    def put_whole(self, batch: T) -> T:
        """Place a batch whose arrays share no rows. Each is split if the devices divide it."""

        def placed(array: Any) -> Any:
            splits = array.ndim and array.size and len(array) == self.padded_size(len(array))
            return put(array, self.by_row if splits else self.replicated)

        return cast(T, jax.tree.map(placed, batch))

    def to_host(self, tree: T, *, first_only: bool = False) -> T:
        """Copy, since the next step takes the buffers. Every process must call this.

        With `first_only`, the other processes only help to gather, and get None for each array.
        """

        def fetch(array: Array) -> Any:
            if is_spread(array := as_plain(array)):
                array = replicated(array).block_until_ready()  # One at a time, so that they fit.
            return to_numpy(array).copy() if self.is_first or not first_only else None

        return cast(T, jax.tree.map(fetch, tree))

    def for_user(self, model: T) -> T:
        """Give each of several processes its own whole copy, which it can use alone."""
        if self.processes == 1:
            return model
        return cast(T, jax.device_put(self.to_host(model), host() if self.splits_weights else None))

    def from_first(self, tree: T) -> T:
        """Return the first process's arrays, on each. Those on a mesh are one array already."""
        if self.processes == 1:
            return tree

        def shared(x: Any) -> Any:  # An array at a time, so that they fit.
            return (
                x if mesh_sharding(x) else multihost_utils.broadcast_one_to_all(x).astype(x.dtype)
            )

        return cast(T, jax.tree.map(shared, tree))


class Stop(NamedTuple):
    signal: int  # Or 0.
    is_requested: bool  # By a callback.


class StopFlag:
    """Lets all processes stop at the same step, when any of them has a reason to."""

    def __init__(self, mesh: DeviceMesh, received: Received) -> None:
        self._mesh, self._received, self.is_requested = mesh, received, False
        self._under_way: Any = np.zeros(2, np.int32)

    def all_reduce(self, wait: bool = False) -> Stop:
        """Unless they `wait`, several processes get the result of the call before."""
        mesh, own = self._mesh, Stop(self._received.signal, self.is_requested)
        if mesh.processes == 1:
            return own
        by_device = mesh.replicated.update(spec=PartitionSpec(tuple(mesh.sizes)))
        row = np.array([own], np.int32)
        rows = jax.make_array_from_callback((len(mesh.devices), 2), by_device, lambda _: row)
        earlier, self._under_way = self._under_way, jnp.max(rows, 0)
        number, is_requested = to_numpy(self._under_way if wait else earlier).tolist()
        return Stop(number, bool(is_requested))


def processes_agree(facts: Any) -> bool:
    """Wait for all processes, and say whether each gave the same JSON-like `facts`."""
    if jax.process_count() == 1:
        return True
    own = np.uint32(zlib.crc32(json.dumps(facts, sort_keys=True).encode()))
    return len({*multihost_utils.process_allgather(own).tolist()}) == 1
