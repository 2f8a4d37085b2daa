"""Convolution as a matrix product over patches, a few images at a time.

On a CPU, XLA multiplies matrices several times as fast as it finds a convolution's gradients. The
patches of a whole batch would leave the cache and lose that gain.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cpu.patches import (
    can_take_taps,
    count_taps,
    overlap_add,
    positions,
    taps_of,
)
from burnjax.ops.backends.xla.cpu.tiling import BLOCK_BYTES, over_blocks
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Windows

_MAX_BYTES_PER_IMAGE = 64 * 2**20
_FEW_CHANNELS = 16


def supports(x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array) -> bool:
    return groups == 1 and can_take_taps(x, weight, windows)


def is_faster(x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array) -> bool:
    outputs, inputs = weight.shape[:2]
    # XLA's own is fast unless it has a single channel, a stride or no padding.
    is_wide_and_unpadded = outputs > _FEW_CHANNELS and not _is_padded(windows)
    is_slow = inputs == 1 or (inputs >= 16 and (_is_strided(windows) or is_wide_and_unpadded))
    return count_taps(windows) == 1 or (is_slow and _is_worth_copying(x, weight, windows))


def has_faster_grads(x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array) -> bool:
    outputs, inputs = weight.shape[:2]
    is_slow = _is_strided(windows) or 4 * inputs < outputs
    return count_taps(windows) == 1 or (is_slow and _is_worth_copying(x, weight, windows))


def has_faster_weight_grad(
    x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array
) -> bool:
    """Also where XLA's is slow at stride 1. Elsewhere, patches can take twice its time."""
    outputs, inputs = weight.shape[:2]
    if _is_padded(windows):
        is_slow = outputs > _FEW_CHANNELS and count_taps(windows) <= 9
    else:
        is_slow = outputs > _FEW_CHANNELS or inputs <= 8
    is_faster_alone = is_slow and _is_worth_copying(x, weight, windows)
    return is_faster_alone or has_faster_grads(x, weight, windows, groups)


def _is_strided(windows: Windows) -> bool:
    return any(window.stride > 1 for window in windows)


def _is_padded(windows: Windows) -> bool:
    return any(window.before or window.after for window in windows)


def _is_worth_copying(x: Shaped, weight: Shaped, windows: Windows) -> bool:
    """Copying out the patches pays only for images, and if enough output channels share them."""
    is_shared = len(windows) > 1 and weight.shape[0] >= weight.shape[1]
    return is_shared and _patch_bytes(x, windows) <= _MAX_BYTES_PER_IMAGE


def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    def block(x: Array, matrix: Array) -> tuple[Array, None]:
        y = _patches(x, windows) @ matrix.T
        return y.reshape(len(x), *positions(x, windows), len(matrix)), None

    y: Array = over_blocks(backend, block, [x], [_as_matrix(weight)], **_sizes(x, weight, windows))[
        0
    ]
    return y


def grads(
    backend: Backend, x: Array, weight: Array, windows: Windows, groups: int, dy: Array
) -> tuple[Array, Array]:
    def block(dy: Array, x: Array, matrix: Array) -> tuple[Array, Array]:
        rows = lax.collapse(dy, 0, -1)
        shares = (rows @ matrix).reshape(*dy.shape[:-1], -1)
        dx = overlap_add(jnp.split(shares, count_taps(windows), -1), windows, x.shape[1:-1])
        return dx, rows.T @ _patches(
            x if count_taps(windows) == 1 else x + dependent_zero(dy), windows
        )

    dx, dmatrix = over_blocks(
        backend, block, [dy, x], [_as_matrix(weight)], **_sizes(x, weight, windows)
    )
    return dx, jnp.moveaxis(dmatrix.reshape(len(weight), *weight.shape[2:], -1), -1, 1)


def _as_matrix(weight: Array) -> Array:
    """`[out, in, *kernel]` to `[out, taps * in]`."""
    return lax.collapse(jnp.moveaxis(weight, 1, -1), 1)


def _patches(x: Array, windows: Windows) -> Array:
    """`[batch, *size, in]` to `[batch * positions, taps * in]`."""
    taps = taps_of(x, windows)
    if x.shape[-1] == 1:  # Interleaving would copy one value at a time, so copy whole planes.
        return lax.collapse(jnp.stack([tap[..., 0] for tap in taps]), 1).T
    return lax.collapse(lax.concatenate(taps, x.ndim - 1), 0, -1)


def _patch_bytes(x: Shaped, windows: Windows) -> int:
    return int(
        math.prod(positions(x, windows)) * count_taps(windows) * x.shape[-1] * x.dtype.itemsize
    )


def _sizes(x: Array, weight: Array, windows: Windows) -> dict[str, Any]:
    row = _patch_bytes(x, windows)
    if count_taps(windows) == 1:  # Nothing is copied that blocks could keep in the cache.
        return {"bytes_per_row": row, "block_bytes": row * len(x)}
    # Each block reads the whole weight, so it should be the larger of the two.
    return {"bytes_per_row": row, "block_bytes": max(BLOCK_BYTES, 2 * weight.nbytes)}
