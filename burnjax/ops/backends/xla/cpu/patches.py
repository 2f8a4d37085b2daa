"""What each cell of a kernel sees of an image, and the transpose of that. Channels come last."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cpu.tiling import is_static_f32_or_f64
from burnjax.ops.backends.xla.dispatch import Algorithm
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Window, Windows, pad_dim

_MAX_TAPS = 49  # Each tap is a slice in the compiled program.


def can_take_taps(x: Shaped, weight: Shaped, windows: Windows) -> bool:
    return (
        is_static_f32_or_f64(x, weight)
        and all(window.spacing == 1 for window in windows)
        and count_taps(windows) <= _MAX_TAPS
    )


def grad_rows(
    name: str,
    grads: Callable[..., tuple[Array, Array]],
    supports: Callable[..., bool],
    is_faster: Callable[..., bool],
    is_weight_grad_faster: Callable[..., bool] | None = None,
) -> list[Algorithm]:
    """Make the table's rows for an algorithm that computes a convolution's gradients together.

    Where only one is wanted, zeros stand in for the array that it does not read, and XLA drops the
    other gradient.
    """

    def input_grad(backend: Backend, x: Shaped, weight: Array, *rest: Any) -> Array:
        return grads(backend, jnp.zeros_like(rest[-1], shape=x.shape), weight, *rest)[0]

    def weight_grad(backend: Backend, x: Array, weight: Shaped, *rest: Any) -> Array:
        return grads(backend, x, jnp.zeros_like(rest[-1], shape=weight.shape), *rest)[1]

    rows: list[Any] = [
        (kernels.conv_grads, grads, is_faster),
        (kernels.conv_input_grad, input_grad, is_faster),
        (kernels.conv_weight_grad, weight_grad, is_weight_grad_faster or is_faster),
    ]
    return [Algorithm(kernel, name, run, "cpu", supports, wins) for kernel, run, wins in rows]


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
