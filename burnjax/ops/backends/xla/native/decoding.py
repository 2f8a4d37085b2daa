"""Products of a few rows, as in decoding. They read each weight once, where it lies."""

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.weights import can_run_quantized, product

MAX_ROWS, _MIN_WEIGHTS = 128, 2**14


def is_matmul_faster(x: Array, weight: Array) -> bool:
    """The rows are packed and the weight is not, so there should be more of the weight."""
    is_large = weight.size >= _MIN_WEIGHTS and x.shape[1] >= 64
    return is_large and (len(x) < 16 or len(x) <= min(MAX_ROWS, len(weight) // 2))


def matmul_nt(backend: Backend, x: Array, weight: Array, scale: Array | None = None) -> Array:
    return product("gemv", x, weight, scale, len(weight))


def supports_quantized(x: Array, data: Array, scale: Array) -> bool:
    return can_run_quantized(data, x, scale)


def is_quantized_faster(x: Array, data: Array, scale: Array) -> bool:
    return len(x) <= MAX_ROWS
