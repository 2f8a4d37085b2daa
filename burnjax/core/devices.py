"""Devices: finding them, and moving arrays so that gradients find their way back."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import Sharding
from numpy.typing import NDArray

from burnjax.core.backend_registry import uses_autodiff
from burnjax.core.sharding import is_spread, replicated
from burnjax.core.static import Static

Device = Any  # jax.Device, which type checkers cannot see.
DeviceLike = Device | Sharding | str

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def device(name: str) -> Device:
    """Find one of this process's devices by a name such as `"cpu"`, `"cpu:1"` or `"cuda:0"`."""
    known = _devices_by_name()
    wanted = str(name).replace("gpu", "rocm" if "rocm:0" in known else "cuda")
    wanted = wanted if ":" in wanted else f"{wanted}:0"
    if wanted not in known:
        raise ValueError(f"There is no device {name!r}. Choose from {', '.join(known)}.")
    return known[wanted]


def _devices_by_name() -> dict[str, Device]:
    known = {}
    for platform in PLATFORMS:
        with contextlib.suppress(RuntimeError):  # JAX's way to say that a platform is absent.
            for index, found in enumerate(jax.local_devices(backend=platform)):
                known[f"{platform}:{index}"] = found
    return known


def default_platform() -> str:
    """Unlike `jax.default_backend`, which says "gpu", this tells CUDA from ROCm."""
    first = jax.local_devices()[0]
    return next(name for name, found in _devices_by_name().items() if found == first).split(":")[0]


def sharding_of(x: Array) -> Sharding | None:
    """Return where `x` is, also under an eager `jax.grad`. Under `jax.jit` it is nowhere yet."""
    value = lax.stop_gradient(x) if isinstance(x, Tracer) else x
    return None if isinstance(value, Tracer) else jax.numpy.asarray(value).sharding


def devices_of(x: Array) -> list[Device]:
    sharding = sharding_of(x)
    if sharding is None:
        raise TypeError(
            "Asked for the device of a traced array, which has none until the compiled function "
            "runs. Ask outside jax.jit and jax.vmap."
        )
    return sorted(sharding.device_set, key=lambda found: found.id)


def transfer(x: Array, target: DeviceLike) -> Array:
    """Move `x`. Its gradient returns to where `x` was."""
    if isinstance(target, str):
        target = device(target)
    if not isinstance(target, jax.Device | Sharding):
        raise TypeError(
            f"to_device got {target!r}, but expected a jax.Device, a sharding or a name "
            "such as 'cpu:0'."
        )
    moved: Array
    if uses_autodiff():
        moved = _transfer(x, target)
    else:
        moved = jax.device_put(x, target, src=sharding_of(x))
    return moved


# Not jitted: a compiled function cannot span two devices, and would hide the source.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _transfer(x: Array, target: DeviceLike) -> Array:
    return _transfer_forward(x, target)[0]


def _transfer_forward(x: Array, target: DeviceLike) -> tuple[Array, Static[Sharding | None]]:
    return jax.device_put(x, target), Static(sharding_of(x))


def _transfer_backward(_: DeviceLike, source: Static[Sharding | None], dy: Array) -> tuple[Array]:
    return (dy if source.value is None else jax.device_put(dy, source.value),)


_transfer.defvjp(_transfer_forward, _transfer_backward)


def to_numpy(x: Any) -> NDArray[Any]:
    """Like `np.asarray`, which aborts the process if `x` is still being computed and then fails.

    If `x` is sharded over several processes, each must call this.
    """
    return np.asarray(jax.block_until_ready(replicated(x) if is_spread(x) else x))


def place_like(values: Any, model: Array) -> Array:
    """Put `values` where `model` is. If JAX is free to move `model`, it may move these too."""
    pinned = not isinstance(model, Tracer) and getattr(model, "committed", False)
    placed: Array = jax.device_put(values, model.sharding if pinned else None)
    return placed
