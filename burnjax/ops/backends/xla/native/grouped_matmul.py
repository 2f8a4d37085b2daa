"""Grouped matrix products, which read each row once, and only the matrices that have rows."""

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native.library import call, can_run

_MAX_QUANTIZED_ROWS = 512  # In the mean group. More repay writing all the weights out as floats.
_WIDEST_VECTOR = 16


def supports(x: Array, other: Array, sizes: Array) -> bool:
    return is_static(sizes) and can_run(x, other)


def matmul(
    backend: Backend, x: Array, weight: Array, sizes: Array, is_transposed: bool = False
) -> Array:
    shape = len(x), weight.shape[1 if is_transposed else 2]
    return call("grouped_matmul", [x, weight, sizes], [shape], [is_transposed])[0]


def matmul_nt(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    return matmul(backend, x, weight, sizes, is_transposed=True)


def matmul_tn(backend: Backend, x: Array, y: Array, sizes: Array) -> Array:
    return call("grouped_matmul_tn", [x, y, sizes], [(len(sizes), x.shape[1], y.shape[1])])[0]


def supports_quantized(x: Array, data: Array, scale: Array, sizes: Array) -> bool:
    return is_static(data) and data.shape[3] % _WIDEST_VECTOR == 0 and can_run(x, scale)


def is_quantized_faster(x: Array, data: Array, scale: Array, sizes: Array) -> bool:
    return len(x) <= _MAX_QUANTIZED_ROWS * len(sizes)


def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array, sizes: Array) -> Array:
    name = f"grouped_matmul_{8 if data.dtype == jnp.int8 else 4}bit"
    return call(name, [x, data, scale, sizes], [(len(x), data.shape[1])])[0]
