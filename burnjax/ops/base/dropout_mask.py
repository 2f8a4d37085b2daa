"""Dropout's masks, which are hashes of a position and so can be drawn again, or in blocks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.general import image_layout, run_formula
from burnjax.ops.base.namespace import Namespace, XpArray


def _uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw from [0, 1) by hashing each position with two words from `key`.

    XLA fuses this into its consumer, whereas on a CPU Threefry is a loop over whole arrays.
    """
    size = math.prod(shape)
    if isinstance(size, int) and size >= 2**32:  # Positions would wrap, and the mask repeat.
        return jax.random.uniform(key, shape, jnp.float32)
    bits = lax.iota(jnp.uint32, size).reshape(shape)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits = _mixed(bits ^ word)
    return _as_fraction(bits)


def _mixed(bits: Array) -> Array:
    """MurmurHash3's finalizer, in which each input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _as_fraction(bits: Array) -> Array:
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _apply_mask(xp: Namespace, x: XpArray, kept: XpArray, scale: XpArray) -> XpArray:
    return xp.where(kept, x * scale, 0)


def drop(backend: Backend, x: Array, key: Array, prob: Array) -> Array:
    thin = functools.partial(run_formula, backend, _apply_mask)
    y: Array = image_layout(backend).pointwise(
        thin, upcast(x), *_kept_and_scale(x, _uniform(key, x.shape), prob)
    )
    return y.astype(x.dtype)


def drop_by_row(
    backend: Backend, x: Array, key: Array, prob: Array, row: Array, column: Array
) -> Array:
    """Draw by the numbers of each row and column, so that any block gets its part of one mask."""
    draws = _as_fraction(_mixed(jnp.add(*row_and_column_hashes(key, row, column))))
    y: Array = run_formula(backend, _apply_mask, x, *_kept_and_scale(x, draws, prob))
    return y


def row_and_column_hashes(key: Array, row: Array, column: Array) -> tuple[Array, Array]:
    words = jax.random.bits(key, (2,), jnp.uint32)
    return _mixed(row ^ words[0]), _mixed(column.astype(jnp.uint32) ^ words[1])


def _kept_and_scale(x: Array, draws: Array, prob: Array) -> tuple[Array, Array]:
    prob = lax.stop_gradient(prob).astype(upcast(x).dtype)
    return draws >= prob, 1 / jnp.where(prob < 1, 1 - prob, 1)
