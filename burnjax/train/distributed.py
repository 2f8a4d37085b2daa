"""Data parallelism and FSDP: the devices and processes of a run, and where its arrays lie."""

import contextlib
import functools
import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from burnjax.core import InputError, Module
from burnjax.core.devices import Device, to_numpy
from burnjax.core.dtypes import as_plain
from burnjax.train.signals import Received

T = TypeVar("T")

_AXIS = "batch"


def make_cpu_devices(count: int | str | None) -> None:
    """Have the CPU appear as `count` devices, which JAX allows only before its first use."""
    has_asked = jax.config.jax_num_cpu_devices > 0
    if isinstance(count, int) and count > 1 and not has_asked:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def host() -> Device | None:
    """Where a whole model may lie that fits no accelerator, unless JAX_PLATFORMS rules it out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def chosen_devices(count: int | str | None) -> list[Device]:
    """Return the first `count` devices of each process, in the order of the processes."""
    by_process = [jax.local_devices(process) for process in range(jax.process_count())]
    present = min(map(len, by_process))
    wanted = present if count == "all" else int(count or 1)
    if wanted > present:
        advice = "Ask for fewer"
        if jax.default_backend() == "cpu":
            advice += f", or set JAX_NUM_CPU_DEVICES={wanted} before Python starts"
        raise InputError(f"devices is {wanted}, but JAX has only {present} here. {advice}.")
    return [device for devices in by_process for device in devices[:wanted]]


class DeviceMesh:
    """`replicated` and `by_row` are shardings. Where they are None, JAX places the arrays."""

    def __init__(self, devices: list[Device], splits_state: bool = False) -> None:
        self.devices, self.splits_state = devices, splits_state and len(devices) > 1
        self.replicated: Any = make_single_device_sharding(devices[0]) if devices else None
        self.by_row: Any = self.replicated
        if len(devices) > 1:
            mesh = Mesh(devices, (_AXIS,), (AxisType.Auto,))
            self.replicated = NamedSharding(mesh, PartitionSpec())
            self.by_row = NamedSharding(mesh, PartitionSpec(_AXIS))
        self.processes = len({device.process_index for device in devices}) or 1
        self.own_device = next((d for d in devices if d.process_index == jax.process_index()), None)
        self.is_first = self.processes == 1 or jax.process_index() == 0

    @classmethod
    def choose(cls, model: Module, devices: int | str | None, sharding: str) -> Self:
        if devices is not None or jax.process_count() > 1:
            return cls(chosen_devices(devices), sharding == "fsdp")
        own = model.devices()
        return cls(own if len(own) == 1 else [])  # A model that its user sharded stays so.

    def _for_weights(self, array: Any) -> Any:
        shape = array.shape if self.splits_state and array.size else ()
        dims = [dim for dim, size in enumerate(shape) if size % len(self.devices) == 0]
        if not dims:
            return self.replicated
        dim = max(dims, key=array.shape.__getitem__)
        return self.replicated.update(spec=PartitionSpec(*[None] * dim, _AXIS))

    def split(self, weights: T) -> T:
        """Under jit, do as `put_weights` does."""
        return self._constrained(weights, self._for_weights)

    def gathered(self, tree: T) -> T:
        """Under jit, do as `replicate` does."""
        return self._constrained(tree, lambda _: self.replicated)

    def _constrained(self, tree: T, sharding_of: Callable[[Array], Any]) -> T:
        if len(self.devices) < 2:
            return tree
        placed: T = jax.lax.with_sharding_constraint(tree, jax.tree.map(sharding_of, tree))
        return placed

    def put_weights(self, tree: T) -> T:
        """Place arrays that every process holds whole, split as `fsdp` asks."""
        return cast(T, jax.tree.map(lambda x: self.put(x, self._for_weights(x)), tree))

    def replicate(self, tree: T) -> T:
        return cast(T, jax.tree.map(lambda x: self.put(x, self.replicated), tree))

    def put(self, array: Any, sharding: Any) -> Any:
        if self.processes == 1:
            return jax.device_put(array, sharding)
        values = to_numpy(array).copy()
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def padded_size(self, rows: int) -> int:
        return rows + -rows % (len(self.devices) or 1)

    def own_rows(self, size: int) -> slice:
        share, index = size // self.processes, 0 if self.is_first else jax.process_index()
        return slice(index * share, (index + 1) * share)

    def put_rows(self, own: T) -> T:
        """Join each process's rows into one batch."""
        if self.processes == 1:
            return cast(T, jax.device_put(own, self.by_row))
        put = functools.partial(jax.make_array_from_process_local_data, self.by_row)
        return cast(T, jax.tree.map(lambda x: put(np.asarray(x)), own))

    def put_whole(self, batch: T) -> T:
        """Place a batch whose arrays share no rows. Each is split if the devices divide it."""

        def put(array: Any) -> Any:
            splits = array.ndim and array.size and len(array) == self.padded_size(len(array))
            return self.put(array, self.by_row if splits else self.replicated)

        return cast(T, jax.tree.map(put, batch))

    def to_host(self, tree: T, *, first_only: bool = False) -> T:
        """Copy, since the next step takes the buffers. Every process must call this.

        With `first_only`, the other processes only help to gather, and get None for each array.
        """

        def fetch(array: Array) -> Any:
            if not (array.is_fully_addressable or array.is_fully_replicated):
                array = _moved(array, self.replicated)
                array.block_until_ready()  # One at a time, so that they fit.
            return to_numpy(as_plain(array)).copy() if self.is_first or not first_only else None

        copied: T = jax.tree.map(fetch, tree)
        return copied

    def for_user(self, model: T) -> T:
        """Give each of several processes its own whole copy, which it can use alone."""
        if self.processes == 1:
            return model
        return cast(T, jax.device_put(self.to_host(model), host() if self.splits_state else None))

    def from_first(self, tree: T) -> T:
        """Return the first process's arrays, on each."""
        if self.processes == 1:
            return tree
        share = multihost_utils.broadcast_one_to_all  # An array at a time, so that they fit.
        return cast(T, jax.tree.map(lambda x: share(x).astype(x.dtype), tree))


@functools.partial(jax.jit, static_argnums=1)
def _moved(array: Array, sharding: Any) -> Array:
    moved: Array = jax.lax.with_sharding_constraint(array, sharding)
    return moved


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
        rows = np.tile(np.array(own, np.int32), (len(mesh.devices) // mesh.processes, 1))
        earlier, self._under_way = self._under_way, jnp.max(mesh.put_rows(rows), 0)
        number, is_requested = to_numpy(self._under_way if wait else earlier).tolist()
        return Stop(number, bool(is_requested))


def processes_agree(facts: Any) -> bool:
    """Wait for all processes, and say whether each gave the same JSON-like `facts`."""
    if jax.process_count() == 1:
        return True
    own = np.uint32(zlib.crc32(json.dumps(facts, sort_keys=True).encode()))
    return len({*multihost_utils.process_allgather(own).tolist()}) == 1
