"""Where arrays are."""

from jax import Array
from jax.typing import ArrayLike

from burnjax.core.devices import Device, DeviceLike, devices_of, transfer
from burnjax.core.dtypes import as_array


def to_device(x: ArrayLike, device: DeviceLike) -> Array:
    """Move `x` to a device, a named device or a sharding. The gradient returns to its source.

    Under `jax.jit` the arguments decide the placement, so move them first.
    """
    return transfer(as_array(x, "The input of to_device"), device)


def device(x: ArrayLike) -> Device:
    """Return the `jax.Device` that holds `x`."""
    devices = devices_of(as_array(x, "The input of device"))
    if len(devices) != 1:
        raise ValueError(
            f"device got an array on {len(devices)} devices, but expected one. Read x.sharding."
        )
    return devices[0]
