"""Matrix products."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import widen
from burnjax.ops.arguments import check_rank, check_vector, floats
from burnjax.ops.layout import channel_sum
from burnjax.ops.primitive import Kernel, Primitive


@Kernel
def matmul(backend: Backend, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """Return `x @ weight + bias`: `[..., in]`, `[in, out]` and `[out]` give `[..., out]`."""
    inputs, matrix, offsets = floats("linear", x=x, weight=weight, bias=bias)
    check_rank("linear", "weight", matrix, "in", "out")
    check_vector("linear", "bias", offsets, matrix.shape[1], "an output")
    if inputs.shape[-1:] != matrix.shape[:1]:
        raise ValueError(
            f"linear got input of shape {inputs.shape}, but expected (..., {matrix.shape[0]}) to "
            f"match the weight of shape {matrix.shape}, which is (in, out). Flatten the input, or "
            "size the weight for its last dim."
        )
    return _linear(inputs, matrix, offsets)


_Saved = tuple[Array, Array, Array | None]


def _linear_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None
) -> tuple[Array, _Saved]:
    y = matmul(backend, x, weight)
    return (y if bias is None else y + jnp.broadcast_to(bias, y.shape)), (x, weight, bias)


def _linear_backward(backend: Backend, saved: _Saved, dy: Array) -> _Saved:
    x, weight, bias = saved
    dx = matmul(backend, dy, weight.T)
    dweight = matmul(backend, _as_matrix(x).T, _as_matrix(dy))
    dbias = None if bias is None else channel_sum(backend, widen(dy)).astype(bias.dtype)
    return dx, dweight, dbias


def _as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


_linear = Primitive("linear", _linear_forward, _linear_backward)
