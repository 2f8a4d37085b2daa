"""Channels come first in the API and last in the arithmetic, where they vectorize.

Each op on images moves the channels last on entry and back on exit. XLA cancels one op's exit
against the next one's entry, so a network of them holds no transposes between its layers.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from burnjax.core.backends import Backend
from burnjax.ops.primitive import Kernel


def channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def pointwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply an elementwise function without breaking the chain of cancelling transposes."""
    if arrays[0].ndim < 4:
        return function(*arrays)
    return channels_first(function(*map(channels_last, arrays)))


@Kernel
def channel_sum(backend: Backend, x: Array) -> Array:
    """Sum `[..., channels]` to `[channels]`."""
    return x.sum(range(x.ndim - 1))
