"""Where a run's arrays lie: with the model, or on a mesh that may span processes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from burnjax.core import InputError, Module
from burnjax.core.devices import Device
from burnjax.core.dtypes import as_plain

T = TypeVar("T")

_AXIS = "batch"


def make_cpu_devices(count: int | str | None) -> None:
    """Have the CPU appear as `count` devices, which JAX allows only before its first use."""
    has_asked = jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    if isinstance(count, int) and count > 1 and not has_asked:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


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
    """`whole` holds an array on every device, and `by_row` splits it. None leaves it to JAX."""

    def __init__(self, devices: list[Device], splits_state: bool = False) -> None:
        self.devices, self._splits_state = devices, splits_state and len(devices) > 1
        self.whole: Any = SingleDeviceSharding(devices[0]) if devices else None
        self.by_row: Any = self.whole
        if len(devices) > 1:
            mesh = Mesh(devices, (_AXIS,), (AxisType.Auto,))
            self.whole = NamedSharding(mesh, PartitionSpec())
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

    def _key(self) -> tuple[Any, ...]:
        return self.whole, self._splits_state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _for_weights(self, array: Any) -> Any:
        shape = array.shape if self._splits_state and array.size else ()
        dims = [dim for dim, size in enumerate(shape) if size % len(self.devices) == 0]
        if not dims:
            return self.whole
        dim = max(dims, key=array.shape.__getitem__)
        return self.whole.update(spec=PartitionSpec(*[None] * dim, _AXIS))

    def split(self, weights: T) -> T:
        """Under jit, do as `put_weights` does."""
        return self._constrained(weights, self._for_weights)

    def gathered(self, tree: T) -> T:
        """Under jit, do as `put_whole` does."""
        return self._constrained(tree, lambda _: self.whole)

    def _constrained(self, tree: T, sharding_of: Callable[[Array], Any]) -> T:
        if len(self.devices) < 2:
            return tree
        placed: T = jax.lax.with_sharding_constraint(tree, jax.tree.map(sharding_of, tree))
        return placed

    def put_weights(self, tree: T) -> T:
        """Place arrays that every process holds whole, split as `fsdp` asks."""
        return cast(T, jax.tree.map(lambda x: self.put(x, self._for_weights(x)), tree))

    def put_whole(self, tree: T) -> T:
        return cast(T, jax.tree.map(lambda x: self.put(x, self.whole), tree))

    def put(self, array: Any, sharding: Any) -> Any:
        if self.processes == 1:
            return jax.device_put(array, sharding)
        values = np.array(array)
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

    def to_host(self, tree: T) -> T:
        """Copy, since the next step takes the buffers. Every process must call this."""

        def fetch(array: Array) -> Any:
            if not (array.is_fully_addressable or array.is_fully_replicated):
                array = _moved(array, self.whole)  # One at a time, so that they fit.
            return np.array(as_plain(array))

        copied: T = jax.tree.map(fetch, tree)
        return copied

    def for_user(self, model: T) -> T:
        """Give each of several processes its own whole copy, which it can use alone."""
        return model if self.processes == 1 else jax.device_put(self.to_host(model))

    def from_first(self, tree: T) -> T:
        """Return the first process's arrays, on each."""
        if self.processes == 1:
            return tree
        shared = multihost_utils.broadcast_one_to_all(tree)
        typed: T = jax.tree.map(lambda new, old: new.astype(old.dtype), shared, tree)
        return typed


@functools.partial(jax.jit, static_argnums=1)
def _moved(array: Array, sharding: Any) -> Array:
    moved: Array = jax.lax.with_sharding_constraint(array, sharding)
    return moved


class Ballot:
    """Lets the processes act together on a number that any one of them has."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._counting: Array | int = 0

    def cast(self, vote: int) -> int:
        """Return the highest vote. Several processes get it a call late, and so need not wait."""
        mesh = self._mesh
        if mesh.processes == 1:
            return vote
        votes = np.full(len(mesh.devices) // mesh.processes, vote, np.int32)
        earlier, self._counting = self._counting, jnp.max(mesh.put_rows(votes))
        return int(earlier)
