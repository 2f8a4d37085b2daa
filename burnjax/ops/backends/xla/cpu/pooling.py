"""Max pooling as a chain of elementwise maxima, which XLA vectorizes and fuses."""

from jax import Array

from burnjax.core import Backend
from burnjax.ops.base.kernels.pooling import running_max
from burnjax.ops.base.windows import MAX_UNROLLED_TAPS, Window


def is_faster(x: Array, axis: int, window: Window) -> bool:
    return window.size <= MAX_UNROLLED_TAPS


def window_max(backend: Backend, x: Array, axis: int, window: Window) -> Array:
    return running_max(x, axis, window)
