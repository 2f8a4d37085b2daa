"""3x3 convolution by Winograd's minimal filtering, with as little as a quarter of the products.

A tile of `m x m` outputs reads `n x n` inputs, where `n = m + 2`. Inputs and weights are each
mapped to `n²` values, which multiply one to one, and the products are mapped back. Each map is
one matrix product, which XLA runs faster than the few additions that it stands for.

Each output's rounding error is in proportion to the largest input of its tile, whether or not its
own window holds that input. So a call with an outlier, a NaN or an infinity is computed directly.
"""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cpu.patches import can_take_taps, positions
from burnjax.ops.backends.xla.cpu.tiling import BLOCK_BYTES, over_blocks
from burnjax.ops.base import kernels
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.kernels.pooling import running_max
from burnjax.ops.base.windows import Window, Windows, pad_dim

# Where the polynomials are evaluated, besides infinity. -1/2 rounds less than the usual -2.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
# What it costs to write and read a value once, in multiply-adds.
_COST_OF_A_COPY = 60
# An input is an outlier if it is so many times the largest of a nearby window.
_OUTLIER_RATIO = 256
_MAX_INPUT = 1e30  # The maps of a larger one might overflow.


def supports(x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array) -> bool:
    return (
        groups == 1
        and [(each.size, each.stride, each.dilation) for each in windows] == [(3, 1, 1)] * 2
        and all(0 <= pad <= 2 for each in windows for pad in (each.before, each.after))
        and can_take_taps(x, weight, windows)
    )


def _cost(x: Shaped, weight: Shaped, windows: Windows, m: int) -> int:
    (outputs, inputs), points = weight.shape[:2], (m + 2) ** 2
    tiles = len(x) * math.prod(-(-count // m) for count in positions(x, windows))
    products = tiles * (inputs * outputs + points * inputs + m * m * outputs)
    copies = tiles * (inputs + outputs) + 2 * inputs * outputs
    return int(points * (products + copies * _COST_OF_A_COPY))


@functools.cache
def _maps(m: int) -> tuple[Any, ...]:
    """Return the maps of the inputs, of the weights and of the outputs, as `[n², cells]`."""

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(_POINTS[m], terms, increasing=True), np.eye(terms)[-1]])

    along_one_dim = np.linalg.inv(evaluation(m + 2)).T, evaluation(3), evaluation(m)
    return tuple(np.kron(each, each) for each in along_one_dim)


class _Tiling:
    def __init__(self, m: int, x: Array, weight: Array) -> None:
        self.m = m
        self.of_inputs, self.of_weights, self.of_outputs = (
            each.astype(x.dtype) for each in _maps(self.m)
        )
        per_tile = len(self.of_inputs) * max(weight.shape[:2]) * x.dtype.itemsize
        self.block_sizes: dict[str, Any] = {
            "bytes_per_row": per_tile * math.prod(-(-n // self.m) for n in x.shape[1:3]),
            # Each block reads all the mapped weights, so it should be no smaller than they are.
            "block_bytes": max(2 * BLOCK_BYTES, per_tile * min(weight.shape[:2])),
        }

    def weights(self, zero: Array, weight: Array, mirrored: bool = False) -> list[Array]:
        """`[out, in, 3, 3]` to `[n², out, in]`."""
        matrix = self.of_weights[:, ::-1] if mirrored else self.of_weights
        return [((matrix + zero) @ weight.reshape(-1, 9).T).reshape(-1, *weight.shape[:2])]

    def mapped(self, matrix: Any, x: Array, before: list[int], size: list[int]) -> Array:
        """Cut `x` into the tiles for an output of `size`, and map them: `[n², tiles, channels]`."""
        side = math.isqrt(matrix.shape[1])
        windows = tuple(
            Window(side, self.m, before=pad, after=(count - 1) // self.m * self.m + side - n - pad)
            for pad, count, n in zip(before, size, x.shape[1:3], strict=True)
        )
        for axis, window in enumerate(windows, start=1):
            x = pad_dim(x, axis, 0, window.before, window.after)
        # One dim at a time: a slice for each of the n² cells would take thrice as long to compile.
        by_column = jnp.stack(windows[1].taps(x, 2))
        cells = jnp.stack(windows[0].taps(by_column, 2)).reshape(side * side, -1)
        return jnp.matmul(matrix, cells).reshape(len(matrix), -1, x.shape[-1])

    def image(self, products: Array, size: list[int]) -> Array:
        """`[n², tiles, channels]` to `[batch, *size, channels]`."""
        m, channels, (rows, columns) = self.m, products.shape[2], (-(-n // self.m) for n in size)
        tiles = jnp.matmul(self.of_outputs.T, lax.collapse(products, 1)).reshape(
            m, m, -1, rows, columns, channels
        )
        whole = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(-1, rows * m, columns * m, channels)
        return whole[:, : size[0], : size[1]]


def _inspect(m: int, x: Array, windows: Windows) -> tuple[Array, Array]:
    """Return whether there is an outlier, and which outputs' inputs are all zero."""
    x = lax.stop_gradient(x)
    # XLA would copy `x` for a `where` before the reduction. A max may drop a NaN, but no sum.
    sizes = jnp.abs(x).max(3)
    sizes = jnp.where((sizes < _MAX_INPUT) & ~jnp.isnan(x.sum(3)), sizes, jnp.inf)
    for axis, window in enumerate(windows, start=1):
        sizes = running_max(sizes, axis, window).clip(0)
    nearby, reach = sizes, Window(2 * m - 1, before=m - 1, after=m - 1)  # It covers any tile.
    for axis in (1, 2):
        nearby = running_max(nearby, axis, reach)
    is_drowned = (sizes > 0) & (sizes < nearby / _OUTLIER_RATIO)
    return (is_drowned | (sizes == jnp.inf)).any(), sizes == 0


def _zeroed(y: Array, is_zero: Array) -> Array:
    """Take away the rounding errors of windows of zeros, but not their derivatives."""
    return y - jnp.where(is_zero[..., None], lax.stop_gradient(y), 0)


@dataclasses.dataclass(frozen=True)
class Winograd:
    """F(m x m, 3 x 3)."""

    m: int

    def is_faster(
        self, x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array
    ) -> bool:
        return min(weight.shape[:2]) >= 32 and self._is_cheapest(x, weight, windows)

    def has_faster_grads(
        self, x: Shaped, weight: Shaped, windows: Windows, groups: int, *_: Array
    ) -> bool:
        return weight.shape[1] >= 24 and self._is_cheapest(x, weight, windows)

    def _is_cheapest(self, x: Shaped, weight: Shaped, windows: Windows) -> bool:
        outputs, inputs = weight.shape[:2]
        cells = len(x) * math.prod(positions(x, windows))
        by_patches = 9 * inputs * (cells * outputs + (cells + outputs) * _COST_OF_A_COPY)
        cost = functools.partial(_cost, x, weight, windows)
        return self.m == min(_POINTS, key=cost) and cost(self.m) < 0.8 * by_patches

    def conv(
        self, backend: Backend, x: Array, weight: Array, windows: Windows, groups: int
    ) -> Array:
        has_outlier, is_zero = _inspect(self.m, x, windows)
        y: Array = lax.cond(
            has_outlier,
            lambda: kernels.conv.plain(backend, x, weight, windows, groups),
            lambda: self._conv(backend, x, weight, windows, is_zero),
        )
        return y

    def grads(
        self, backend: Backend, x: Array, weight: Array, windows: Windows, groups: int, dy: Array
    ) -> tuple[Array, Array]:
        mirrored = tuple(
            Window(3, before=2 - each.before, after=2 - each.after) for each in windows
        )
        has_outlier, is_zero = _inspect(self.m, dy, mirrored)
        has_outlier |= _inspect(
            self.m, x + dependent_zero(dy), (Window(3, before=1, after=1),) * 2
        )[0]

        def by_tiles() -> tuple[Array, Array]:
            return self._grads(backend, x, weight, windows, dy, is_zero)

        def directly() -> tuple[Array, Array]:
            return kernels.conv_grads.plain(Backend(), x, weight, windows, groups, dy)

        grads: tuple[Array, Array] = lax.cond(has_outlier, directly, by_tiles)
        return grads

    def _conv(
        self, backend: Backend, x: Array, weight: Array, windows: Windows, is_zero: Array
    ) -> Array:
        tiling, size = _Tiling(self.m, x, weight), positions(x, windows)

        def block(x: Array, is_zero: Array, weights: Array) -> tuple[Array, None]:
            inputs = tiling.mapped(tiling.of_inputs, x, [window.before for window in windows], size)
            return _zeroed(
                tiling.image(jnp.einsum("pti,poi->pto", inputs, weights), size), is_zero
            ), None

        y: Array = over_blocks(
            backend, block, [x, is_zero], [weight], prepare=tiling.weights, **tiling.block_sizes
        )[0]
        return y

    def _grads(
        self, backend: Backend, x: Array, weight: Array, windows: Windows, dy: Array, is_zero: Array
    ) -> tuple[Array, Array]:
        """`dx` is a convolution of `dy` with the mirrored weight, and `x` is that one's cotangent.

        So the costly map, of overlapping tiles, is made once for both gradients.
        """
        tiling, size = _Tiling(self.m, x, weight), list(x.shape[1:3])

        def block(dy: Array, x: Array, is_zero: Array, weights: Array) -> tuple[Array, Array]:
            of_dy = tiling.mapped(
                tiling.of_inputs, dy, [2 - window.before for window in windows], size
            )
            of_x = tiling.mapped(tiling.of_outputs, x + dependent_zero(dy), [0, 0], size)
            dx = _zeroed(tiling.image(of_dy @ weights, size), is_zero)
            return dx, jnp.einsum("pto,pti->poi", of_dy, of_x)

        mirrored = functools.partial(tiling.weights, mirrored=True)
        dx, dweights = over_blocks(
            backend, block, [dy, x, is_zero], [weight], prepare=mirrored, **tiling.block_sizes
        )
        return dx, (lax.collapse(dweights, 1).T @ tiling.of_weights[:, ::-1]).reshape(weight.shape)


F2, F4 = Winograd(2), Winograd(4)
