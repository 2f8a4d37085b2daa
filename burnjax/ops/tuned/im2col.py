"""Convolution as a matrix product over patches, a few images at a time.

On a CPU, XLA multiplies matrices several times as fast as it finds a weight gradient. The
patches of a whole batch would leave the cache and lose that gain.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.tuned.blocks import over_blocks
from burnjax.ops.windows import Windows, pad_dim

_MOST_TAPS = 49  # Each tap is a slice in the compiled program.
_MOST_BYTES_PER_IMAGE = 16 * 2**20


def suits(x: Array, windows: Windows, groups: int) -> bool:
    return (
        groups == 1
        and x.dtype in (jnp.float32, jnp.float64)
        and all(isinstance(size, int) and size > 0 for size in x.shape)  # Not symbolic or empty.
        and all(window.spacing == 1 for window in windows)
        and math.prod(window.size for window in windows) <= _MOST_TAPS
        and _patch_bytes(x, windows) <= _MOST_BYTES_PER_IMAGE
    )


def conv(x: Array, weight: Array, windows: Windows) -> Array:
    matrix = lax.collapse(jnp.moveaxis(weight, (1, 0), (-2, -1)), 0, -1)  # [taps * in, out]
    positions = [window.count(n) for window, n in zip(windows, x.shape[1:-1], strict=True)]

    def block(x: Array, matrix: Array) -> Array:
        return (_patches(x, windows) @ matrix).reshape(len(x), *positions, len(weight))

    return over_blocks(block, [x], [matrix], bytes_per_row=_patch_bytes(x, windows))


def weight_grad(x: Array, dy: Array, windows: Windows) -> Array:
    def block(x: Array, dy: Array) -> Array:
        return lax.collapse(dy, 0, -1).T @ _patches(x, windows)

    matrix = over_blocks(block, [x, dy], bytes_per_row=_patch_bytes(x, windows), add=True)
    kernel = [window.size for window in windows]
    return jnp.moveaxis(matrix.reshape(dy.shape[-1], *kernel, x.shape[-1]), -1, 1)


def _patches(x: Array, windows: Windows) -> Array:
    """`[batch, *size, in]` to `[batch * positions, taps * in]`."""
    for axis, window in enumerate(windows, start=1):
        x = pad_dim(x, axis, 0, window.before, window.after)
    taps = [x]
    for axis, window in enumerate(windows, start=1):
        taps = [tap for earlier in taps for tap in window.taps(earlier, axis)]
    if x.shape[-1] == 1:  # Interleaving would copy one value at a time, so copy whole planes.
        return lax.collapse(jnp.stack([tap[..., 0] for tap in taps]), 1).T
    return lax.collapse(lax.concatenate(taps, x.ndim - 1), 0, -1)


def _patch_bytes(x: Array, windows: Windows) -> int:
    cells = (
        window.count(n) * window.size for window, n in zip(windows, x.shape[1:-1], strict=True)
    )
    return math.prod(cells) * x.shape[-1] * x.dtype.itemsize
