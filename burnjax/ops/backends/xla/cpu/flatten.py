"""Flattening images into rows, and back: the one place where their channels really move.

XLA would fuse that transpose with the activation or dropout beside it, and on a CPU the strided
loop that results is not vectorized. So the transpose gets a call that may not be inlined.
"""

import math

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from burnjax.core import Backend
from burnjax.ops.base.layout import channels_first, channels_last

_MIN_VALUES = 2**16


def supports(x: Array, shape: tuple[int, ...]) -> bool:
    return _is_flattening(x.shape, shape) or _is_flattening(shape, x.shape)


def is_faster(x: Array, shape: tuple[int, ...]) -> bool:
    return x.size >= _MIN_VALUES


def _is_flattening(images: tuple[int, ...], rows: tuple[int, ...]) -> bool:
    return (
        len(images) == 4
        and all(isinstance(size, int) for size in images)
        and rows == (images[0], math.prod(images[1:]))
        and min(images[1], images[2] * images[3]) > 1
    )


def reshape(backend: Backend, x: Array, shape: tuple[int, ...]) -> Array:
    return _flatten(x) if x.ndim == 4 else _unflatten(x, shape)


def _flatten(x: Array) -> Array:
    return lax.collapse(_transpose_alone(lax.collapse(channels_last(x), 1, 3)), 1)


def _unflatten(x: Array, shape: tuple[int, ...]) -> Array:
    batch, channels, height, width = shape
    by_pixel = _transpose_alone(x.reshape(batch, channels, height * width))
    return channels_first(by_pixel.reshape(batch, height, width, channels))


@jax.jit
def _transpose(x: Array) -> Array:
    return x.swapaxes(1, 2)


def _transpose_alone(x: Array) -> Array:
    transposed: Array = set_xla_metadata(_transpose(x), inlineable="false")
    return transposed
