"""Attention's masks as ranges: each query sees the keys from its `start` up to its `end`.

That one form serves causality, sliding windows, packed documents, padding at either end and the
filled part of a KV cache. It takes memory linear in the length, and tells a kernel what to skip.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_WINDOW = 2**30  # A longer one hides no more, and would overflow int32.


class KeyRanges(NamedTuple):
    """Two int32 arrays of one shape, which broadcasts to `[batch, queries]`."""

    start: Array
    end: Array


def intersection(*ranges: KeyRanges | None) -> KeyRanges | None:
    """None stands for all the keys."""
    found = None
    for each in filter(None, ranges):
        start, end = found or each
        found = KeyRanges(jnp.maximum(start, each.start), jnp.minimum(end, each.end))
    return found


def around(positions: Array, keys: int, is_causal: bool, window: int | None) -> KeyRanges:
    """The keys that a causal mask and a window leave to queries at these positions."""
    window = window and min(window, _MAX_WINDOW)
    start = jnp.zeros_like(positions) if window is None else positions - (window - 1)
    ahead = 1 if is_causal else window
    return KeyRanges(start, jnp.full_like(positions, keys) if ahead is None else positions + ahead)


def band(queries: int, keys: int, is_causal: bool, window: int | None) -> KeyRanges | None:
    """As `around`, where the last query stands at the last key."""
    if not is_causal and window is None:
        return None
    return around(jnp.arange(keys - queries, keys, dtype=jnp.int32)[None], keys, is_causal, window)


def segments(segment_ids: Array) -> KeyRanges:
    """For each of `[batch, steps]`, the run of equal ids that it lies in."""
    steps = segment_ids.shape[1]
    at = jnp.arange(steps, dtype=jnp.int32)[None]
    is_first = segment_ids != jnp.roll(segment_ids, 1, 1)
    is_last = segment_ids != jnp.roll(segment_ids, -1, 1)
    return KeyRanges(
        lax.cummax(jnp.where(is_first, at, 0), 1),
        lax.cummin(jnp.where(is_last, at + 1, steps), 1, reverse=True),
    )


def inside_padding(is_padding: Array) -> KeyRanges:
    """From the first to the last real key of each row of `[batch, keys]`."""
    keys = is_padding.shape[1]
    at = jnp.arange(keys, dtype=jnp.int32)[None]
    return KeyRanges(
        jnp.where(is_padding, keys, at).min(1, keepdims=True, initial=np.iinfo(np.int32).max),
        jnp.where(is_padding, 0, at + 1).max(1, keepdims=True, initial=0),
    )


def is_outside(ranges: KeyRanges, keys: int) -> Array:
    """Return the dense mask, `[batch, 1, queries, keys]` or less."""
    start, end = (x[:, None, :, None] for x in ranges)
    at = jnp.arange(keys, dtype=jnp.int32)[None, None, None]
    return (at < start) | (at >= end)
