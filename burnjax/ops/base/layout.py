"""Where the arithmetic has an image's channels. In the API they always come first."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


@dataclasses.dataclass(frozen=True)
class ImageLayout:
    """With `has_channels_last`, an op moves the channels last on entry, and back on exit.

    They vectorize there. XLA cancels one op's exit against the next one's entry, so a network of
    such ops holds no transposes between its layers.
    """

    has_channels_last: bool

    @property
    def channel_axis(self) -> int:
        return -1 if self.has_channels_last else 1

    @property
    def first_spatial_axis(self) -> int:
        return 1 if self.has_channels_last else 2

    def enter(self, x: Array) -> Array:
        return channels_last(x) if self.has_channels_last else x

    def exit(self, x: Array) -> Array:
        return channels_first(x) if self.has_channels_last else x

    def pointwise(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Apply an elementwise function without breaking the chain of cancelling transposes."""
        rank = max(array.ndim for array in arrays)
        if rank < 4 or not self.has_channels_last:
            return function(*arrays)
        moved = (channels_last(lax.expand_dims(x, range(rank - x.ndim))) for x in arrays)
        return jax.tree.map(channels_first, function(*moved))
