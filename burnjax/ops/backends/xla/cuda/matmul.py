"""Products of a few rows with a large weight, as in decoding."""

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla import portable
from burnjax.ops.backends.xla.blocks import is_static

_MAX_ROWS, _MIN_WEIGHTS = 256, 2**18


def is_faster(x: Array, weight: Array) -> bool:
    if x.ndim != 2 or weight.ndim != 2 or not is_static(x, weight):
        return False
    return len(x) <= _MAX_ROWS and weight.size >= _MIN_WEIGHTS


# XLA would merge the products that share an input, and copy their weights to do so at every call.
# Behind a barrier, each has an input of its own.
def matmul(backend: Backend, x: Array, weight: Array) -> Array:
    return portable.delay(backend, x, weight) @ weight


def matmul_nt(backend: Backend, x: Array, weight: Array) -> Array:
    return portable.matmul_nt(backend, portable.delay(backend, x, weight), weight)
