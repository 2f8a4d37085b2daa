"""Which CPU algorithm a convolution gets. None leaves it to XLA.

The rules come from timing each algorithm over many shapes. `benchmarks.sweep` checks them.
"""

from collections.abc import Callable

from jax import Array

from burnjax.core.backend_registry import Backend
from burnjax.ops.backends.xla.cpu import depthwise, im2col, winograd
from burnjax.ops.backends.xla.cpu.patches import count_taps
from burnjax.ops.backends.xla.cpu.tiling import is_static_f32_or_f64
from burnjax.ops.base.windows import Windows
from burnjax.ops.nn.conv import conv_grads

_MAX_TAPS = 49  # Each tap is a slice in the compiled program.
_FEW_CHANNELS = 16


def forward(x: Array, weight: Array, windows: Windows, groups: int) -> Callable[..., Array] | None:
    outputs, inputs = weight.shape[:2]
    if not _is_tunable(x, weight, windows, groups):
        return None
    if groups > 1:
        return depthwise.conv
    if min(inputs, outputs) >= 32 and winograd.is_faster(x, weight, windows):
        return winograd.conv
    # XLA's own is fast unless it has a single channel, a stride or no padding.
    is_wide_and_unpadded = outputs > _FEW_CHANNELS and not _is_padded(windows)
    is_slow = inputs == 1 or (inputs >= 16 and (_is_strided(windows) or is_wide_and_unpadded))
    return (
        im2col.conv
        if count_taps(windows) == 1 or (is_slow and im2col.is_faster(x, weight, windows))
        else None
    )


def backward(
    x: Array, weight: Array, windows: Windows, groups: int
) -> Callable[..., tuple[Array, Array]] | None:
    outputs, inputs = weight.shape[:2]
    if not _is_tunable(x, weight, windows, groups):
        return None
    if groups > 1:
        return depthwise.grads
    if inputs >= 24 and winograd.is_faster(x, weight, windows):
        return winograd.grads
    if count_taps(windows) == 1:
        return im2col.grads
    if not im2col.is_faster(x, weight, windows):
        return None
    if _is_strided(windows) or 4 * inputs < outputs:
        return im2col.grads
    return _weight_by_patches if _has_slow_weight_gradient(weight, windows) else None


def _has_slow_weight_gradient(weight: Array, windows: Windows) -> bool:
    """Where XLA's is slow at stride 1. Elsewhere, patches can take twice its time."""
    outputs, inputs = weight.shape[:2]
    if _is_padded(windows):
        return outputs > _FEW_CHANNELS and count_taps(windows) <= 9
    return outputs > _FEW_CHANNELS or inputs <= 8


def _weight_by_patches(x: Array, weight: Array, dy: Array, windows: Windows) -> tuple[Array, Array]:
    dx, _ = conv_grads.plain(Backend(), x, weight, dy, windows, 1)
    return dx, im2col.grads(x, weight, dy, windows)[1]


def _is_tunable(x: Array, weight: Array, windows: Windows, groups: int) -> bool:
    return (
        is_static_f32_or_f64(x, weight)
        and (groups == 1 or weight.shape[:2] == (groups, 1))
        and all(window.spacing == 1 for window in windows)
        and count_taps(windows) <= _MAX_TAPS
    )


def _is_strided(windows: Windows) -> bool:
    return any(window.stride > 1 for window in windows)


def _is_padded(windows: Windows) -> bool:
    return any(window.before or window.after for window in windows)
