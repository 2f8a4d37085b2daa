"""A linear layer over quantized weights, which neither pass keeps in floats."""

import jax.numpy as jnp
from jax import Array

from burnjax._utils.checks import floats
from burnjax.core.backend_registry import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.quantized import dequantized, unpacked
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.shapes import as_matrix

_Saved = tuple[Array, Array, Array]


def quantized_linear(x: Array, data: Array, scale: Array) -> Array:
    """Return `x @ dequantized(data, scale).T`."""
    inputs, scale = floats("linear", x=x, weight=scale)
    return _quantized_linear(inputs, data, scale)


def _forward(backend: Backend, x: Array, data: Array, scale: Array) -> tuple[Array, _Saved]:
    y = kernels.quantized_matmul(backend, as_matrix(x), data, scale)
    return jnp.reshape(y, (*x.shape[:-1], len(data))), (x, data, scale)


def _backward(backend: Backend, saved: _Saved, dy: Array) -> tuple[Array, None, Array]:
    (x, data, scale), dy = saved, as_matrix(dy)
    dx = kernels.matmul(backend, dy, dequantized(data, kernels.delay(backend, scale, dy)))
    levels = unpacked(data).astype(scale.dtype)
    dweight = kernels.matmul_tn(backend, dy, as_matrix(x)).reshape(levels.shape)
    return dx.reshape(x.shape), None, (dweight * levels).sum(2)


_quantized_linear = Primitive("quantized_linear", _forward, _backward)
