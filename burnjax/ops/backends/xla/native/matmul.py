"""Products of two matrices. A foreign call fuses no transpose, so it takes them as options."""

import dataclasses
from typing import Any

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.decoding import MAX_ROWS
from burnjax.ops.backends.xla.native.library import can_run
from burnjax.ops.backends.xla.native.weights import can_run_quantized, product
from burnjax.ops.base.kernels.quantized import quantized_width

_SMALL_MATRIX, _MIN_PRODUCTS = 2**20, 2**21


@dataclasses.dataclass(frozen=True)
class Matmul:
    transposes_x: bool
    transposes_y: bool

    def supports(self, x: Array, y: Array) -> bool:
        return x.ndim == y.ndim == 2 and can_run(x, y)

    def is_faster(self, x: Array, y: Array) -> bool:
        """XLA would fold a transpose nearby into a thin product, where a copy is felt."""
        rows, columns = self._shape(x, y)
        side = min(rows, columns, x.size // rows)
        is_small = max(x.size, y.size, rows * columns) <= _SMALL_MATRIX
        return side >= (16 if is_small else 96) and x.size * columns >= _MIN_PRODUCTS

    def run(
        self, backend: Backend, x: Array, y: Array, u: Array | None = None, v: Array | None = None
    ) -> Array:
        rows, columns = self._shape(x, y)
        return product("matmul", x, y, None, columns, [u, v], dataclasses.astuple(self), rows)

    def _shape(self, x: Array, y: Array) -> tuple[int, int]:
        return x.shape[self.transposes_x], y.shape[not self.transposes_y]


NN, NT, TN = Matmul(False, False), Matmul(False, True), Matmul(True, False)


def supports_low_rank(x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> bool:
    return can_run(x, y, u, v)


def is_low_rank_faster(x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> bool:
    return Matmul(False, transposes_y).is_faster(x, y)


def low_rank(backend: Backend, x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> Array:
    return Matmul(False, transposes_y).run(backend, x, y, u, v)


def supports_quantized(x: Array, data: Array, scale: Array, *rest: Any) -> bool:
    return can_run_quantized(data, x, scale, *rest[:2])


def is_quantized_low_rank_faster(x: Array, data: Array, scale: Array, *rest: Any) -> bool:
    """A few rows are faster apart from the adapter, against a weight that is not packed."""
    return len(x) > MAX_ROWS or not rest[-1]


def quantized(
    backend: Backend,
    x: Array,
    data: Array,
    scale: Array,
    u: Array | None = None,
    v: Array | None = None,
    is_transposed: bool = True,
) -> Array:
    columns = len(data) if is_transposed else quantized_width(data)
    return product("matmul", x, data, scale, columns, [u, v], [False, is_transposed])
