"""Max pooling along one axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.kernels.pooling import running_max
from burnjax.ops.base.windows import MAX_UNROLLED_TAPS, Window


def supports(x: Array, axis: int, window: Window) -> bool:
    return window.size <= MAX_UNROLLED_TAPS and can_run(x)


def is_faster(x: Array, axis: int, window: Window) -> bool:
    """XLA fuses windows that do not overlap with the layers around. Later dims fill the lanes."""
    return window.span > window.stride and math.prod(x.shape[axis + 1 :]) >= 8


def supports_bwd(dy: Array, winners: Array, axis: int, window: Window, length: int) -> bool:
    return window.size <= MAX_UNROLLED_TAPS and isinstance(length, int) and can_run(dy)


def is_faster_bwd(dy: Array, winners: Array, axis: int, window: Window, length: int) -> bool:
    return is_faster(dy, axis, window)


def fwd(
    backend: Backend, x: Array, axis: int, window: Window, used: Any = (True, True)
) -> tuple[Array, ...]:
    if not used[1]:  # XLA fuses the maxima alone with the layer before.
        return running_max(x, axis, window), x
    shape = _with_length(x, axis, window.count(x.shape[axis]))
    results: list[Any] = [shape, jax.ShapeDtypeStruct(shape, jnp.uint8)]
    return tuple(call("window_max_fwd", [x], results, _options(axis, window)))


def bwd(
    backend: Backend, dy: Array, winners: Array, axis: int, window: Window, length: int
) -> Array:
    shape = _with_length(dy, axis, length)
    return call("window_max_bwd", [dy, winners], [shape], _options(axis, window))[0]


def _with_length(x: Array, axis: int, length: int) -> tuple[int, ...]:
    return *x.shape[:axis], length, *x.shape[axis + 1 :]


def _options(axis: int, window: Window) -> list[int]:
    return [axis, window.size, window.stride, window.dilation, window.before, window.after]
