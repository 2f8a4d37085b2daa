"""What each cell of a kernel sees of an image, and the transpose of that. Channels come last."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.backends.xla.cpu.tiling import is_static_f32_or_f64
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Window, Windows, pad_dim

_MAX_TAPS = 49  # Each tap is a slice in the compiled program.


def can_take_taps(x: Shaped, weight: Shaped, windows: Windows) -> bool:
    return (
        is_static_f32_or_f64(x, weight)
        and all(window.spacing == 1 for window in windows)
        and count_taps(windows) <= _MAX_TAPS
    )


def zeros_for(unread: Shaped, dy: Array) -> Array:
    """Stands in when only one of two joint gradients is wanted. XLA drops the other."""
    return jnp.zeros_like(dy, shape=unread.shape)


def count_taps(windows: Windows) -> int:
    return math.prod(window.size for window in windows)


def positions(x: Shaped, windows: Windows) -> list[int]:
    return [window.count(n) for window, n in zip(windows, x.shape[1:-1], strict=True)]


def taps_of(x: Array, windows: Windows) -> list[Array]:
    """Return a `[batch, *positions, channels]` for each cell of the kernel, in row-major order."""
    amounts = [(window.before, window.after, 0) for window in windows]
    taps = [lax.pad(x, x.dtype.type(0), [(0, 0, 0), *amounts, (0, 0, 0)])]
    for axis, window in enumerate(windows, start=1):
        taps = [tap for earlier in taps for tap in window.taps(earlier, axis)]
    return taps


def overlap_add(taps: Sequence[Array], windows: Windows, size: Sequence[int]) -> Array:
    """Add each tap back onto the cells that `taps_of` reads it from."""
    for axis in range(len(windows), 0, -1):
        window = windows[axis - 1]
        groups = (taps[at : at + window.size] for at in range(0, len(taps), window.size))
        taps = [_add_along(group, axis, window, size[axis - 1]) for group in groups]
    return taps[0]


def _add_along(taps: Sequence[Array], axis: int, window: Window, length: int) -> Array:
    """Cells a stride apart get the same taps, so each such phase is summed densely."""
    cells = -(-length // window.stride)
    phases: list[list[Array]] = [[] for _ in range(window.stride)]
    for number, tap in enumerate(taps):
        shift, phase = divmod(number * window.dilation - window.before, window.stride)
        if -tap.shape[axis] < shift < cells:
            phases[phase].append(pad_dim(tap, axis, 0, shift, cells - shift - tap.shape[axis]))
    shape = (*taps[0].shape[:axis], cells, *taps[0].shape[axis + 1 :])
    sums = [
        functools.reduce(jnp.add, terms or [jnp.zeros_like(taps[0], shape=shape)])
        for terms in phases
    ]
    return lax.slice_in_dim(
        lax.collapse(jnp.stack(sums, axis + 1), axis, axis + 2), 0, length, 1, axis
    )
