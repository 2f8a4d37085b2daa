"""Resize and GridSample."""

import itertools
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax.core.dtypes import is_float, upcast
from burnjax.onnx.importer.registry import Flag, Ints, Static, Tensor, ints, namespace, op
from burnjax.ops._internal import cubic

_Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"linear": 1, "cubic": 2}


def _filter(distance: Tensor, mode: str, a: float) -> Tensor:
    """The weight of a sample: a triangle, or Keys' cubic."""
    xp, d = namespace(distance), abs(distance)
    return xp.maximum(1 - d, 0) if mode == "linear" else cubic(d, a, xp)


@op("Resize")
def resize(
    x: Array,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Static | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: _Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Array:
    if mode != "nearest" and not is_float(x):
        raise ValueError(f"mode={mode!r} is not supported for {x.dtype}, but only for floats.")
    axes = tuple(axis % x.ndim for axis in axes) or tuple(range(x.ndim))
    factors, counts = _scales(
        [x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy
    )
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = roi.reshape(2, -1).T if crops and roi is not None else [(0, 1)] * len(axes)
    y, is_outside = x if mode == "nearest" else upcast(x), np.array(False)
    for axis, scale, count, bound in zip(axes, factors, counts, bounds, strict=True):
        length, column = x.shape[axis], (-1, *[1] * (x.ndim - 1 - axis))
        at = _positions(coordinate_transformation_mode, length, count, scale, bound)
        if np.array_equal(at, np.arange(length)):
            continue
        if crops:
            is_outside = is_outside | ((at < 0) | (at > length - 1)).reshape(column)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](at.round(9))  # Rounding errors must not break a tie.
            y = jnp.take(y, nearest.clip(0, length - 1).astype(int), axis)
            continue
        squeeze = min(scale, 1) if antialias else 1
        radius = math.ceil(_RADII[mode] / squeeze)
        cells = np.floor(at).astype(int) + np.arange(1 - radius, radius + 1)[:, None]
        weights = _filter((cells - at) * squeeze, mode, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((cells >= 0) & (cells < length))
        weights = (weights / weights.sum(0)).astype(y.dtype)
        taps = zip(cells.clip(0, length - 1), weights, strict=True)
        y = sum(
            (jnp.take(y, cell, axis) * weight.reshape(column) for cell, weight in taps),
            jnp.zeros(()),
        )
    return (jnp.where(is_outside, extrapolation_value, y) if crops else y).astype(x.dtype)


def _scales(
    lengths: list[int], scales: Static | None, sizes: Static | None, policy: str
) -> tuple[list[float], Ints]:
    """Return each axis' scale and new length."""
    if scales is not None and scales.size:
        return scales.tolist(), ints(np.floor(scales * np.array(lengths, scales.dtype)).astype(int))
    if sizes is None:
        raise ValueError("it has neither scales nor sizes.")
    ratios = (sizes / lengths).tolist()
    if policy == "stretch":
        return ratios, ints(sizes)
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [scale] * len(lengths), tuple(math.floor(scale * n + 0.5) for n in lengths)


def _positions(mode: str, length: int, count: int, scale: float, bound: Any) -> NDArray[Any]:
    """Where in the input each value of the output lies."""
    at = np.arange(count, dtype=np.float64)
    if mode in ("align_corners", "tf_crop_and_resize"):
        if not math.isclose(scale * length, count, rel_tol=1e-6):
            raise ValueError(
                f"{mode} with the fractional length {scale * length:g} is not supported, since "
                "runtimes disagree on it. Export the model with sizes, not scales."
            )
        start, end = map(float, bound)
        if count == 1:
            return at if mode == "align_corners" else at + (start + end) / 2 * (length - 1)
        return (start + at * (end - start) / (count - 1)) * (length - 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and count == 1):
        return at / scale
    offset = (length - count / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


@op("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    kind, taps = mode.removeprefix("bi"), []
    for length, along in zip(x.shape[2:], jnp.unstack(upcast(grid), axis=-1)[::-1], strict=True):
        low, high = (0, length - 1) if align_corners else (-0.5, length - 0.5)
        at = low + (along + 1) / 2 * (high - low)
        if kind == "nearest":
            pairs = [(jnp.round(at), jnp.ones(()))]
        else:
            cells = [jnp.floor(at) + step for step in range(1 - _RADII[kind], _RADII[kind] + 1)]
            pairs = [(cell, _filter(cell - at, kind, -0.75)) for cell in cells]
        taps.append([_padded(*pair, length, (low, high), padding_mode) for pair in pairs])
    rows = jnp.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    y, x_last = jnp.zeros(()), jnp.moveaxis(x, 1, -1)
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        y += x_last[rows, *indices] * jnp.expand_dims(math.prod(weights), -1)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


def _padded(
    cell: Array, weight: Array, length: int, edges: tuple[float, float], mode: str
) -> tuple[Array, Array]:
    """Bring a cell into the image."""
    low, span = edges[0], edges[1] - edges[0]
    if mode == "zeros":
        weight = jnp.where((cell >= 0) & (cell < length), weight, 0)
    elif mode == "reflection" and span:
        cell = low + span - jnp.abs((cell - low) % (2 * span) - span)
    return cell.clip(0, length - 1).astype(int), weight
