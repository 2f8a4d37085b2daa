"""Convolution of each channel by itself, as shifted multiplications."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.layout import channel_sum
from burnjax.ops.tuned.blocks import over_blocks
from burnjax.ops.tuned.taps import overlap_add, taps_of
from burnjax.ops.windows import Windows


def conv(x: Array, weight: Array, windows: Windows) -> Array:
    terms = map(jnp.multiply, taps_of(x, windows), lax.collapse(weight, 1).T)
    return functools.reduce(jnp.add, terms)


def grads(x: Array, weight: Array, dy: Array, windows: Windows) -> tuple[Array, Array]:
    def block(dy: Array, x: Array, factors: Array) -> tuple[Array, Array]:
        dx = overlap_add([dy * factor for factor in factors], windows, x.shape[1:-1])
        return dx, jnp.stack([channel_sum(tap * dy) for tap in taps_of(x, windows)])

    factors = lax.collapse(weight, 1).T
    dx, dfactors = over_blocks(block, [dy, x], [factors], bytes_per_row=4 * x[0].nbytes)
    return dx, dfactors.T.reshape(weight.shape)
