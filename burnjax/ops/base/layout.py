"""Channels come first in the API and last in the arithmetic, where they vectorize.

Each op on images moves the channels last on entry and back on exit. XLA cancels one op's exit
against the next one's entry, so a network of them holds no transposes between its layers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def pointwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """Apply an elementwise function without breaking the chain of cancelling transposes."""
    rank = max(array.ndim for array in arrays)
    if rank < 4:
        return function(*arrays)
    moved = (channels_last(lax.expand_dims(array, range(rank - array.ndim))) for array in arrays)
    return jax.tree.map(channels_first, function(*moved))


def channel_sum(x: Array) -> Array:
    """Sum `[..., channels]` to `[channels]`."""
    return x.sum(range(x.ndim - 1))
