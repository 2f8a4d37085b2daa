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

    def run(self, backend: Backend, x: Array, y: Array) -> Array:
        return call("matmul", [x, y], [self._shape(x, y)], dataclasses.astuple(self))[0]

    def _shape(self, x: Array, y: Array) -> tuple[int, int]:
        return x.shape[self.transposes_x], y.shape[not self.transposes_y]


NN, NT, TN = Matmul(False, False), Matmul(False, True), Matmul(True, False)
