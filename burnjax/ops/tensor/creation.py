"""New arrays, and changes of dtype and device. `device` is a device, its name or a sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from burnjax._utils.checks import check_choice, integer, operand, scalar, scalar_of, sizes
from burnjax.core.backend_registry import Backend
from burnjax.core.devices import Device, DeviceLike, devices_of, transfer
from burnjax.core.dtypes import as_array, is_float, kind_of, resolve_dtype
from burnjax.core.scope import check_key
from burnjax.core.static import Static
from burnjax.ops.base.primitive import Primitive, without_gradient
from burnjax.ops.tensor.indexing import mask_fill
from burnjax.ops.tensor.shape import expand

Size = int | Sequence[int]
Distribution = tuple[Any, ...]

_PARAMETERS = {"uniform": ("low", "high"), "normal": ("mean", "std"), "bernoulli": ("p",)}


def _placed(x: Array, device: DeviceLike | None) -> Array:
    return x if device is None else transfer(x, device)


def full(
    shape: Size,
    fill_value: ArrayLike,
    dtype: DTypeLike = "float32",
    *,
    device: DeviceLike | None = None,
) -> Array:
    """Return an array that holds `fill_value` everywhere."""
    fill = scalar_of("full", "fill_value", fill_value, resolve_dtype(dtype))
    return expand(_placed(fill, device), sizes("full", shape))


def zeros(shape: Size, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None) -> Array:
    """Return an array of zeros."""
    return full(sizes("zeros", shape), 0, dtype, device=device)


def ones(shape: Size, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None) -> Array:
    """Return an array of ones."""
    return full(sizes("ones", shape), 1, dtype, device=device)


def zeros_like(x: ArrayLike) -> Array:
    """Return zeros with the shape, dtype and device of `x`."""
    return _zeros_like(operand("zeros_like", x))


_zeros_like = without_gradient("zeros_like", lambda xp, x: xp.zeros_like(x))


def ones_like(x: ArrayLike) -> Array:
    """Return ones with the shape, dtype and device of `x`."""
    return full_like(operand("ones_like", x), 1)


def full_like(x: ArrayLike, fill_value: ArrayLike) -> Array:
    """Return `fill_value` with the shape, dtype and device of `x`."""
    base = zeros_like(operand("full_like", x))
    return mask_fill(base, True, scalar_of("full_like", "fill_value", fill_value, base.dtype))


def arange(
    start: int, end: int, dtype: DTypeLike = "int32", *, device: DeviceLike | None = None
) -> Array:
    """Count from `start` up to, and not including, `end`."""
    return arange_step(start, end, 1, dtype, device=device)


def arange_step(
    start: int, end: int, step: int, dtype: DTypeLike = "int32", *, device: DeviceLike | None = None
) -> Array:
    """Return the numbers of Python's `range(start, end, step)`."""
    op, dtype = "arange", resolve_dtype(dtype)
    if step == 0:
        raise ValueError("arange_step got step=0, but expected a step that moves.")
    numbers = range(integer(op, "start", start), integer(op, "end", end), integer(op, "step", step))
    counting = jnp.result_type(int)
    for bound in (*numbers[:1], *numbers[-1:]):
        for holder in (dtype, counting):
            scalar_of(op, "an end of the range", bound, holder)
    counted = jnp.arange(len(numbers), dtype=counting) * numbers.step + numbers.start
    return _placed(counted.astype(dtype), device)


def eye(size: int, dtype: DTypeLike = "float32", *, device: DeviceLike | None = None) -> Array:
    """Return the `[size, size]` identity matrix."""
    return _placed(jnp.eye(integer("eye", "size", size, 0), dtype=resolve_dtype(dtype)), device)


def random(
    key: Array,
    shape: Size,
    distribution: Distribution = ("uniform", 0.0, 1.0),
    dtype: DTypeLike = "float32",
    *,
    device: DeviceLike | None = None,
) -> Array:
    """Draw from `("uniform", low, high)`, `("normal", mean, std)` or `("bernoulli", p)`.

    `high` is excluded. Integers can be uniform or Bernoulli, and bools Bernoulli.
    The draws are JAX's on every backend.
    """
    check_key(key, "random")
    shape, dtype = sizes("random", shape), resolve_dtype(dtype)
    name, *parameters = distribution if isinstance(distribution, tuple | list) else [distribution]
    check_choice("random", "distribution", name, list(_PARAMETERS))
    if len(parameters) != len(_PARAMETERS[name]):
        raise ValueError(
            f"random got {distribution!r}, but expected ({name!r}, {', '.join(_PARAMETERS[name])})."
        )
    if name == "bernoulli":
        drawn = jax.random.bernoulli(key, scalar("random", "p", parameters[0], 0, 1), shape)
    elif name == "uniform" and kind_of(dtype) != "bool":
        drawn = _uniform(key, shape, dtype, *parameters)
    elif kind_of(dtype) == "float":
        mean, std = (
            scalar("random", "mean", parameters[0]),
            scalar("random", "std", parameters[1], 0),
        )
        drawn = jax.random.normal(key, shape, jnp.promote_types(dtype, jnp.float32)) * std + mean
    else:
        raise TypeError(f"random cannot draw {dtype} from a {name} distribution. Ask for floats.")
    return _placed(drawn.astype(dtype), device)


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any, low: Any, high: Any) -> Array:
    if isinstance(low, int | float) and isinstance(high, int | float) and not low < high:
        raise ValueError(f"random got low={low} and high={high}, but expected low < high.")
    if kind_of(dtype) == "int":
        for name, bound in (("low", low), ("high - 1", high - 1)):
            scalar_of("random", name, bound, dtype)
        wide = jnp.promote_types(dtype, jnp.int32)
        low, high = (scalar_of("random", "a bound", bound, wide) for bound in (low, high))
        return jax.random.randint(key, shape, low, high, wide)
    low, high = (scalar_of("random", "a bound", bound, dtype) for bound in (low, high))
    wide = jnp.promote_types(dtype, jnp.float32)
    drawn = jax.random.uniform(key, shape, wide, low.astype(wide), high.astype(wide)).astype(dtype)
    return jnp.where(drawn < high, drawn, low)  # Rounding may have reached the excluded end.


def random_like(
    key: Array, x: ArrayLike, distribution: Distribution = ("uniform", 0.0, 1.0)
) -> Array:
    """Draw as `random` does, with the shape, dtype and device of `x`."""
    base = zeros_like(operand("random_like", x))
    return base + random(key, base.shape, distribution, base.dtype)


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Convert to a dtype. Floats truncate towards zero to give integers, and only 0 is false."""
    values, dtype = operand("cast", x), resolve_dtype(dtype)
    if values.dtype == dtype and not jax.typeof(values).weak_type:
        return values
    if is_float(values) and kind_of(dtype) == "float":
        return _cast(values, dtype=dtype)
    return values.astype(dtype)


def _cast_forward(backend: Backend, x: Array, dtype: Any) -> tuple[Array, Static[Any]]:
    return x.astype(dtype), Static(x.dtype)


def _cast_backward(backend: Backend, original: Static[Any], dy: Array, dtype: Any) -> tuple[Array]:
    return (dy.astype(original.value),)


_cast = Primitive("cast", _cast_forward, _cast_backward)


def detach(x: ArrayLike) -> Array:
    """Return `x`, through which no gradient flows."""
    return lax.stop_gradient(operand("detach", x))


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
