"""Grouped matrix products, which read each row once, and only the matrices that have rows."""

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.backends.xla.native.weights import can_run_quantized, product


def supports(x: Array, other: Array, sizes: Array) -> bool:
    return is_static(sizes) and can_run(x, other)


def matmul(
    backend: Backend, x: Array, weight: Array, sizes: Array, is_transposed: bool = False
) -> Array:
    columns = weight.shape[1 if is_transposed else 2]
    return product("grouped_matmul", x, weight, None, columns, [sizes], [is_transposed])


def matmul_nt(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    return matmul(backend, x, weight, sizes, is_transposed=True)


def matmul_tn(backend: Backend, x: Array, y: Array, sizes: Array) -> Array:
    shapes = [(len(sizes), x.shape[1], y.shape[1])]
    return call("grouped_matmul_tn", [x, y, sizes], shapes, as_stored=[0, 1], stored_results=[0])[0]


def supports_quantized(x: Array, data: Array, scale: Array, sizes: Array) -> bool:
    return can_run_quantized(data, x, scale)


def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array, sizes: Array) -> Array:
    return product("grouped_matmul", x, data, scale, data.shape[1], [sizes], [True])
