"""Convolution of each channel by itself, as shifted multiplications."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cpu.patches import can_take_taps, overlap_add, taps_of
from burnjax.ops.backends.xla.cpu.tiling import over_blocks
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.kernels.general import channel_sum
from burnjax.ops.base.windows import Windows

_BLOCK_BYTES = 2**16


def supports(x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array) -> bool:
    return groups > 1 and weight.shape[:2] == (groups, 1) and can_take_taps(x, weight, windows)


def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    terms = map(jnp.multiply, taps_of(x, windows), lax.collapse(weight, 1).T)
    return functools.reduce(jnp.add, terms)


def input_grad(
    backend: Backend, x: Shaped, weight: Array, windows: Windows, groups: int, dy: Array
) -> Array:
    shares = [dy * factor for factor in lax.collapse(weight, 1).T]
    return overlap_add(shares, windows, x.shape[1:-1])


def weight_grad(
    backend: Backend, x: Array, weight: Shaped, windows: Windows, groups: int, dy: Array
) -> Array:
    def products(dy: Array, x: Array) -> tuple[None, list[Array]]:
        # XLA copies each tap that it reduces, but not one that it adds onto the earlier rows'.
        return None, [tap * dy for tap in taps_of(x + dependent_zero(dy), windows)]

    _, sums = over_blocks(
        backend, products, [dy, x], bytes_per_row=dy[0].nbytes, block_bytes=_BLOCK_BYTES
    )
    return jnp.stack([channel_sum.plain(backend, each) for each in sums], 1).reshape(weight.shape)
