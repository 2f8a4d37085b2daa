"""Decoding: a few rows meet each weight once, so memory sets the pace."""

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native.library import call, can_run

_MAX_ROWS, _MAX_QUANTIZED_ROWS, _MIN_WEIGHTS = 15, 64, 2**14
_WIDEST_VECTOR = 16


def is_matmul_faster(x: Array, weight: Array) -> bool:
    return len(x) <= _MAX_ROWS and weight.size >= _MIN_WEIGHTS and x.shape[1] >= 64


def matmul_nt(backend: Backend, x: Array, weight: Array) -> Array:
    return call("gemv", [x, weight], [(len(x), len(weight))])[0]


def supports_quantized(x: Array, data: Array, scale: Array) -> bool:
    return is_static(data) and data.shape[2] % _WIDEST_VECTOR == 0 and can_run(x, scale)


def is_quantized_faster(x: Array, data: Array, scale: Array) -> bool:
    return len(x) <= _MAX_QUANTIZED_ROWS


def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array) -> Array:
    bits = 8 if data.dtype == jnp.int8 else 4
    return call(f"gemv_{bits}bit", [x, data, scale], [(len(x), len(data))])[0]
