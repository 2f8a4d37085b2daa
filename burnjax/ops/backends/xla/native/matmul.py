"""Products of two matrices. A foreign call fuses no transpose, so it takes them as options."""

import dataclasses

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.library import call, can_run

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
        return call("matmul", [x, y, u, v], [self._shape(x, y)], dataclasses.astuple(self))[0]

    def _shape(self, x: Array, y: Array) -> tuple[int, int]:
        return x.shape[self.transposes_x], y.shape[not self.transposes_y]


NN, NT, TN = Matmul(False, False), Matmul(False, True), Matmul(True, False)


def supports_low_rank(x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> bool:
    return can_run(x, y, u, v)


def is_low_rank_faster(x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> bool:
    return Matmul(False, transposes_y).is_faster(x, y)


def low_rank(backend: Backend, x: Array, y: Array, u: Array, v: Array, transposes_y: bool) -> Array:
    return Matmul(False, transposes_y).run(backend, x, y, u, v)
