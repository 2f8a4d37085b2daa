"""Convolution of each channel by itself, as shifted multiplications."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.backends.xla.cpu.patches import overlap_add, taps_of
from burnjax.ops.backends.xla.cpu.tiling import over_blocks
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.layout import channel_sum
from burnjax.ops.base.windows import Windows

_BLOCK_BYTES = 2**16


def conv(x: Array, weight: Array, windows: Windows) -> Array:
    terms = map(jnp.multiply, taps_of(x, windows), lax.collapse(weight, 1).T)
    return functools.reduce(jnp.add, terms)


def grads(x: Array, weight: Array, dy: Array, windows: Windows) -> tuple[Array, Array]:
    def products(dy: Array, x: Array) -> tuple[None, list[Array]]:
        # XLA copies each tap that it reduces, but not one that it adds onto the earlier rows'.
        return None, [tap * dy for tap in taps_of(x + dependent_zero(dy), windows)]

    shares = [dy * factor for factor in lax.collapse(weight, 1).T]
    _, sums = over_blocks(products, [dy, x], bytes_per_row=dy[0].nbytes, block_bytes=_BLOCK_BYTES)
    dweight = jnp.stack([channel_sum(each) for each in sums], 1).reshape(weight.shape)
    return overlap_add(shares, windows, x.shape[1:-1]), dweight
