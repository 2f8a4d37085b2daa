"""Reading images between their pixels, for grid sampling and deformable convolution."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.nn.interpolate import BICUBIC_A, cubic_far, cubic_near

_Saved = tuple[Array, Array, Array | None]


class Sampling(NamedTuple):
    mode: str = "bilinear"
    padding_mode: str = "zeros"
    align_corners: bool = False


class _Tap(NamedTuple):
    """For each position along one dim, one of the pixels that it reads."""

    cell: XpArray
    is_inside: XpArray
    weight: XpArray
    slope: XpArray  # The weight's derivative by the position.


def _padded(xp: Namespace, at: XpArray, length: XpArray, sampling: Sampling) -> tuple[XpArray, Any]:
    """Return the position whose value the padding has at `at`, and its derivative."""
    slope = xp.ones_like(at)
    if sampling.padding_mode == "zeros":
        return at, slope
    if sampling.padding_mode == "reflection":
        low = 0 if sampling.align_corners else -0.5
        span = xp.clip(length - 1 - 2 * low, 1.0, None)
        phase = (at - low) % (2 * span)
        at = low + xp.where(phase < span, phase, 2 * span - phase)
        slope = xp.where(phase < span, slope, -slope)
    is_clipped = (at <= 0) | (at >= length - 1)
    return xp.where(is_clipped, xp.where(at <= 0, 0, length - 1), at), xp.where(
        is_clipped, 0, slope
    )


def _cubic_weights(t: XpArray) -> list[tuple[XpArray, XpArray]]:
    """Keys' filter and its derivative, for the four pixels around a fraction `t`."""

    def near(d: XpArray, sign: int) -> tuple[XpArray, XpArray]:
        return cubic_near(d), sign * (3 * (BICUBIC_A + 2) * d - 2 * (BICUBIC_A + 3)) * d

    def far(d: XpArray, sign: int) -> tuple[XpArray, XpArray]:
        return cubic_far(d), sign * BICUBIC_A * (d - 2) * (3 * d - 4)

    return [far(1 + t, 1), near(t, 1), near(1 - t, -1), far(2 - t, -1)]


def _taps_along(xp: Namespace, at: XpArray, length: XpArray, sampling: Sampling) -> list[_Tap]:
    """As in PyTorch, the padding moves each pixel of a bicubic filter, and else the position."""
    if sampling.mode == "bicubic":
        first = xp.floor(at)
        cells = [_padded(xp, first + step, length, sampling)[0] for step in range(-1, 3)]
        weights = _cubic_weights(at - first)
    else:
        at, slope = _padded(xp, at, length, sampling)
        if sampling.mode == "nearest":
            cells, weights = [xp.round(at)], [(xp.where(xp.isnan(at), at, 1), 0 * slope)]
        else:
            first = xp.floor(at)
            cells, weights = [first, first + 1], [(1 - (at - first), -slope), (at - first, slope)]
    insides = [(cell >= 0) & (cell < length) for cell in cells]
    return [
        _Tap(xp.astype(xp.where(is_inside, cell, 0), xp.int32), is_inside, *weight)
        for cell, is_inside, weight in zip(cells, insides, weights, strict=True)
    ]


def _taps(xp: Namespace, points: XpArray, size: XpArray, sampling: Sampling) -> list[list[_Tap]]:
    """The rows around each point, and the columns."""
    lengths = xp.astype(size, points.dtype)
    return [_taps_along(xp, points[:, dim], lengths[dim], sampling) for dim in (0, 1)]


def _pixel(row: _Tap, column: _Tap, size: XpArray) -> tuple[XpArray, XpArray]:
    """Return its flat index, and whether it exists. No weight of 0 would hide a NaN."""
    return row.cell * size[1] + column.cell, row.is_inside & column.is_inside


def _interpolated(
    xp: Namespace,
    pixels: XpArray,
    points: XpArray,
    gains: XpArray,
    size: XpArray,
    sampling: Sampling,
) -> XpArray:
    y = 0
    for row, column in itertools.product(*_taps(xp, points, size, sampling)):
        cell, is_inside = _pixel(row, column, size)
        weight = gains * row.weight * column.weight
        y += xp.where(is_inside[:, None], xp.take(pixels, cell, axis=0), 0) * weight[:, None]
    return y


def _pixel_rule(
    xp: Namespace,
    totals: tuple[XpArray, ...],
    taps: tuple[_Tap, _Tap],
    dy: XpArray,
    pixels: XpArray,
    gains: XpArray,
    size: XpArray,
) -> tuple[XpArray, ...]:
    """Add one neighbouring pixel's terms to the cotangents."""
    (dpixels, drows, dcolumns, dgains), (row, column) = totals, taps
    (cell, is_inside), weight = _pixel(row, column, size), row.weight * column.weight
    shares = xp.where(is_inside[:, None], dy * (gains * weight)[:, None], 0)
    dweight = xp.where(is_inside, xp.sum(dy * xp.take(pixels, cell, axis=0), axis=1), 0)
    return (
        xp.scatter_add(dpixels, 0, cell, shares),
        drows + dweight * gains * row.slope * column.weight,
        dcolumns + dweight * gains * row.weight * column.slope,
        dgains + dweight * weight,
    )


def _flattened(x: Array, points: Array, gains: Array | None) -> tuple[list[Array], Array]:
    """Return the three in one dtype, with the images' pixels on one dim, and the images' size."""
    batch, height, width, channels = x.shape
    pixels = x.reshape(batch, height * width, channels)
    gains = jnp.ones_like(points[..., 0]) if gains is None else gains
    dtype = jnp.promote_types(points.dtype, upcast(x).dtype)
    size = jnp.stack([jnp.asarray(length, jnp.int32) for length in (height, width)])
    return [array.astype(dtype) for array in (pixels, points, gains)], size


def _sample_forward(
    backend: Backend, x: Array, points: Array, gains: Array | None, sampling: Sampling
) -> tuple[Array, _Saved]:
    """Read `[batch, h, w, channels]` at `[batch, n, 2]` rows and columns, times `[batch, n]`."""
    arrays, size = _flattened(x, points, gains)
    of_image = functools.partial(run_formula, backend, _interpolated, sampling=sampling)
    # Mapped over the batch, and not indexed, so that a sharded one stays where it is.
    y = jax.vmap(of_image, (0, 0, 0, None))(*arrays, size)
    return y.astype(x.dtype), (x, points, gains)


def _sample_backward(
    backend: Backend, saved: _Saved, dy: Array, sampling: Sampling
) -> tuple[Array | None, ...]:
    arrays, size = _flattened(*saved)

    def of_image(dy: Array, pixels: Array, points: Array, gains: Array) -> tuple[Array, ...]:
        taps: Any = run_formula(backend, _taps, points, size, sampling=sampling)
        rows, columns = (jax.tree.map(lambda *parts: jnp.stack(parts), *each) for each in taps)
        count = len(rows.cell)

        def add_pixel(number: Array, totals: Any) -> Any:
            row = jax.tree.map(lambda x: x[number // count], rows)
            column = jax.tree.map(lambda x: x[number % count], columns)
            pair: Any = row, column
            return run_formula(backend, _pixel_rule, totals, pair, dy, pixels, gains, size)

        # Unrolled, XLA would hold the terms of all 4 or 16 pixels at once, each as large as dy.
        zeros = tuple(map(jnp.zeros_like, (pixels, gains, gains, gains)))
        dpixels, drows, dcolumns, dgains = lax.fori_loop(0, count**2, add_pixel, zeros)
        return dpixels, jnp.stack([drows, dcolumns], 1), dgains

    cotangents = jax.vmap(of_image)(dy.astype(arrays[0].dtype), *arrays)
    return tuple(
        None if x is None else dx.reshape(x.shape).astype(x.dtype)
        for x, dx in zip(saved, cotangents, strict=True)
    )


sample = Primitive("sample", _sample_forward, _sample_backward)
