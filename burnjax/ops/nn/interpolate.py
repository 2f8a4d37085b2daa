"""Adaptive pools and interpolation: each spatial dim is multiplied by a fixed, sparse matrix."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray
from scipy.sparse import csr_array

from burnjax._utils.checks import Shape, check_choice
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.windows import PerDim, per_dim
from burnjax.ops.nn.pooling import average_pool, images

Floats = NDArray[np.float64]

BICUBIC_A = -0.75


def cubic_near(distance: XpArray, a: float = BICUBIC_A) -> XpArray:
    """Keys' cubic filter, at distances up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: XpArray, a: float = BICUBIC_A) -> XpArray:
    """The same, from 1 to 2."""
    return a * (distance - 1) * (distance - 2) ** 2


def cubic(distance: XpArray, a: float = BICUBIC_A, xp: Any = np) -> XpArray:
    far = xp.where(distance >= 2, 0, cubic_far(distance, a))
    return xp.where(distance <= 1, cubic_near(distance, a), far)


def _lanczos3(distance: Floats) -> Floats:
    # sinc is not quite 0 at whole numbers, and a tiny weight would still pass on a NaN.
    return np.where(distance % 1 == 0, distance == 0, np.sinc(distance) * np.sinc(distance / 3))


# For each mode, how many cells it reaches on either side, and their weight by distance.
_FILTERS: dict[str, tuple[int, Callable[[Floats], Floats]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, cubic),
    "lanczos3": (3, _lanczos3),
}


def adaptive_avg_pool1d(x: ArrayLike, output_size: PerDim) -> Array:
    """Average `[batch, channels, length]` into bins, as `adaptive_avg_pool2d` does."""
    return _adaptive_pool("adaptive_avg_pool1d", 1, x, output_size)


def adaptive_avg_pool2d(x: ArrayLike, output_size: PerDim) -> Array:
    """Average `[batch, channels, height, width]` into `output_size` bins.

    Along a dim of length `n`, bin `i` runs from `floor(i * n / out)` to `ceil((i + 1) * n / out)`.
    """
    return _adaptive_pool("adaptive_avg_pool2d", 2, x, output_size)


def adaptive_avg_pool3d(x: ArrayLike, output_size: PerDim) -> Array:
    """Average `[batch, channels, d, h, w]` into bins, as `adaptive_avg_pool2d` does."""
    op = "adaptive_avg_pool3d"
    return _adaptive_pool(op, 3, autocast_float32(images(op, 3, x)), output_size)


def _adaptive_pool(op: str, dims: int, x: ArrayLike, output_size: PerDim) -> Array:
    values, bins = _checked(op, dims, x, output_size)
    kernel, uneven = zip(*map(divmod, values.shape[2:], bins), strict=True)
    if any(uneven):
        return _resample(values, size=bins, mode="average", align_corners=False)
    return average_pool(op, dims, values, (kernel, None, 0), count_pad=True, ceil_mode=False)


def interpolate(
    x: ArrayLike, output_size: PerDim, *, mode: str = "nearest", align_corners: bool = True
) -> Array:
    """Resize images, without antialiasing.

    Args:
        x: `[batch, channels, height, width]`.
        output_size: The new height and width, or one int for both.
        mode: `"nearest"` reads `floor(i * in / out)`, and `"nearest_exact"` reads
            `floor((i + 0.5) * in / out)`. `"bilinear"` and `"bicubic"` repeat the edge, and
            `"lanczos3"` leaves out the taps beyond it.
        align_corners: Whether the corner pixels' centers stay in place. PyTorch defaults to False.
            Both nearest modes ignore it.

    >>> ops.interpolate(jnp.array([[[[0.0, 2.0]]]]), (1, 3), mode="bilinear").tolist()
    [[[[0.0, 1.0, 2.0]]]]
    """
    check_choice("interpolate", "mode", mode, ["nearest", "nearest_exact", *_FILTERS])
    values, size = _checked("interpolate", 2, x, output_size)
    return _resample(
        autocast_float32(values), size=size, mode=mode, align_corners=bool(align_corners)
    )


def _checked(op: str, dims: int, x: ArrayLike, output_size: PerDim) -> tuple[Array, Shape]:
    values = images(op, dims, x)
    if 0 in values.shape[2:]:
        raise ValueError(f"{op} got input of size {values.shape[2:]}, but expected some cells.")
    return values, per_dim(op, "output_size", output_size, dims)


def _matrix(mode: str, align_corners: bool, inputs: int, outputs: int) -> csr_array:
    """Return the `[outputs, inputs]` weights. Dense, those for a second of audio take gigabytes."""
    index = np.arange(outputs)[:, None]
    taps: NDArray[Any] = index * inputs // outputs
    weights: NDArray[Any] = np.ones(taps.shape)
    if mode == "average":
        ends = -(-(index + 1) * inputs // outputs)
        taps = taps + np.arange((ends - taps).max())
        weights = taps < ends
    elif mode == "nearest_exact":
        taps = (2 * index + 1) * inputs // (2 * outputs)
    elif mode != "nearest":
        if align_corners:
            source = index * (inputs - 1) / max(outputs - 1, 1)
        else:
            source = (index + 0.5) * inputs / outputs - 0.5
        reach, weigh = _FILTERS[mode]
        taps = np.floor(source).astype(int) + np.arange(1 - reach, reach + 1)
        counted = (taps >= 0) & (taps < inputs) if mode == "lanczos3" else 1
        weights = weigh(np.abs(taps - source)) * counted
    cells = index.repeat(taps.shape[1]), taps.clip(0, inputs - 1).ravel()
    weights = weights / weights.sum(1, keepdims=True)
    matrix = csr_array((weights.ravel(), cells), (outputs, inputs))  # Repeated cells add up.
    matrix.eliminate_zeros()
    return matrix


def _taps(matrix: csr_array) -> tuple[NDArray[np.int32], Floats]:
    """Return each row's columns and weights, filled up with zeros to the longest row."""
    counts = np.diff(matrix.indptr)
    is_used = np.arange(counts.max()) < counts[:, None]
    columns, weights = np.zeros(is_used.shape, np.int32), np.zeros(is_used.shape)
    columns[is_used], weights[is_used] = matrix.indices, matrix.data
    return columns, weights


def _weighted_taps(
    xp: Namespace, x: XpArray, columns: XpArray, factors: XpArray, axis: int
) -> XpArray:
    taps = xp.take(x, xp.reshape(columns, (-1,)), axis=axis)
    taps = xp.reshape(taps, (*x.shape[:axis], *columns.shape, *x.shape[axis + 1 :]))
    factors = xp.reshape(factors, (*columns.shape, *[1] * (x.ndim - 1 - axis)))
    return xp.sum(xp.where(factors != 0, taps, 0) * factors, axis=axis + 1)


def _multiply(backend: Backend, x: Array, matrices: Sequence[csr_array]) -> Array:
    """Use only the weights that are not 0. A dense product would spread a NaN everywhere."""
    layout = kernels.image_layout(backend)
    y = upcast(layout.enter(x))
    for axis, matrix in enumerate(matrices, layout.first_spatial_axis):
        columns, weights = _taps(matrix)
        factors = jnp.asarray(weights, y.dtype)
        y = run_formula(backend, _weighted_taps, y, jnp.asarray(columns), factors, axis=axis)
    return layout.exit(y.astype(x.dtype))


def _resample_forward(
    backend: Backend, x: Array, size: Shape, mode: str, align_corners: bool
) -> tuple[Array, Static[Shape]]:
    matrices = map(functools.partial(_matrix, mode, align_corners), x.shape[2:], size)
    return _multiply(backend, x, list(matrices)), Static(x.shape[2:])


def _resample_backward(
    backend: Backend, old: Static[Shape], dy: Array, size: Shape, mode: str, align_corners: bool
) -> tuple[Array]:
    matrices = map(functools.partial(_matrix, mode, align_corners), old.value, size)
    return (_multiply(backend, dy, [matrix.T.tocsr() for matrix in matrices]),)


_resample = Primitive("resample", _resample_forward, _resample_backward)
