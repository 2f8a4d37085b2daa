"""The positions of a row's steps, where it holds packed documents or follows a KV cache."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from burnjax._utils.checks import check_shape, operand
from burnjax.nn.kv_cache import check_cached_rows
from burnjax.ops._internal import key_ranges


class Positions(NamedTuple):
    """Both are `[batch, steps]`. Padding takes no position, and repeats the one before it."""

    at: Array
    lengths: Array | None = None  # Of each step's document, in a packed row.


def in_segments(shape: tuple[int, ...], segment_ids: Array, mask_pad: Array | None) -> Positions:
    """Count from 0 in each run of equal ids."""
    ids = operand("The model", segment_ids, ("int",), "segment_ids")
    check_shape("The model", "segment_ids", ids, shape)
    counts = _real_so_far(shape, mask_pad)
    before = jnp.pad(counts, [(0, 0), (1, 0)])
    first, last = (jnp.take_along_axis(before, x, 1) for x in key_ranges.segments(ids))
    return Positions((counts - first - 1).clip(0), last - first)


def without_padding(mask_pad: Array) -> Positions:
    counts = _real_so_far(mask_pad.shape, mask_pad)
    return Positions((counts - 1).clip(0))


def after(cache: Any, x: Array, mask_pad: Array | None) -> Array:
    """Count the steps of `x` on from the cache's `position`. Padding before any of them gets -1."""
    position: Array = cache.position
    check_cached_rows(x, position)
    return position[:, None] + _real_so_far(x.shape[:2], mask_pad) - 1


def _real_so_far(shape: tuple[int, ...], mask_pad: Array | None) -> Array:
    is_real = jnp.ones(shape, bool) if mask_pad is None else jnp.logical_not(mask_pad)
    return is_real.cumsum(1, jnp.int32)
