"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from burnjax import nn, ops
from burnjax.onnx.importer.registry import Flag, Matrix, op


@op("MatMul")
def matmul(a: Array, b: Matrix) -> Array:
    return _product(a, b, is_transposed=False)


@op("Gemm")
def gemm(
    a: Array,
    b: Matrix,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,  # noqa: N803
    transB: Flag = 0,  # noqa: N803
) -> Array:
    y = _scaled(_product(a.mT if transA and a.ndim > 1 else a, b, bool(transB)), alpha)
    return y if c is None or beta == 0 else y + _scaled(c, beta)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else (factor * x).astype(x.dtype)


def _product(a: Array, b: Matrix, is_transposed: bool) -> Array:
    if isinstance(b, nn.Linear):
        if (b.layout == "col") == is_transposed:
            return b(a)
        b = b.weight.value
    return ops.matmul(a, b.mT if is_transposed else b)


@op("Einsum")
def einsum(*xs: Array, equation: str) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *xs)


@op("Det")
def det(x: Array) -> Array:
    determinant: Array = jnp.linalg.det(x)
    return determinant
