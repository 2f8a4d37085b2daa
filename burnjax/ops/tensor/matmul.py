"""Matrix products."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import NUMBERS, check_rank, check_shape, check_vector, floats, promoted
from burnjax.core.backend_registry import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.general import add_bias
from burnjax.ops.base.kernels.quantized import unpacked
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.shapes import as_matrix, unbroadcast
from burnjax.ops.tensor.shape import squeeze_dim, unsqueeze_dim


def matmul(x: ArrayLike, y: ArrayLike) -> Array:
    """Multiply `[..., m, k]` by `[..., k, n]`. Leading dims and vectors are as in NumPy."""
    left, right = promoted("matmul", NUMBERS, x=x, y=y)
    leading = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False)
    if (
        0 in (left.ndim, right.ndim)
        or left.shape[-1] != right.shape[-2:][0]
        or any(1 not in (a, b) and a != b for a, b in leading)
    ):
        raise ValueError(
            f"matmul got shapes {left.shape} and {right.shape}, but expected (..., m, k) and "
            "(..., k, n) with leading dims that broadcast."
        )
    if right.ndim == 1:
        return squeeze_dim(matmul(left, unsqueeze_dim(right, 1)), -1)
    if left.ndim == 1:
        return squeeze_dim(matmul(unsqueeze_dim(left, 0), right), -2)
    return _matmul(left, right)


def _matmul_forward(backend: Backend, x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
    return kernels.matmul(backend, x, y), (x, y)


def _matmul_backward(
    backend: Backend, saved: tuple[Array, Array], dz: Array
) -> tuple[Array, Array]:
    x, y = saved
    if y.ndim == 2:  # One product sums over the batch, without a copy of dy for each item.
        dx = kernels.matmul_nt(backend, as_matrix(dz), y).reshape(x.shape)
        return dx, kernels.matmul_tn(backend, as_matrix(x), as_matrix(dz))
    dx, dy = kernels.matmul(backend, dz, y.mT), kernels.matmul(backend, x.mT, dz)
    return unbroadcast(dx, x.shape), unbroadcast(dy, y.shape)


_matmul = Primitive("matmul", _matmul_forward, _matmul_backward)


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """Return `x @ weight + bias`: `[..., in]`, `[in, out]` and `[out]` give `[..., out]`.

    The weight is the transpose of PyTorch's.

    >>> ops.linear(jnp.ones((5, 2)), jnp.ones((2, 3)), jnp.ones(3))[0].tolist()
    [3.0, 3.0, 3.0]
    """
    return _linear(*linear_operands("linear", x, weight, bias), is_transposed=False)


def linear_transposed(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`linear` for a weight of `[out, in]`, which a native kernel would otherwise get a copy of."""
    return _linear(*linear_operands("linear", x, weight, bias, True), is_transposed=True)


def linear_operands(
    op: str, x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, is_transposed: bool = False
) -> list[Array]:
    inputs, matrix, offsets = floats(op, x=x, weight=weight, bias=bias)
    _linear_shape(op, inputs, matrix, offsets, is_transposed)
    return [inputs, matrix, offsets]


def _linear_shape(
    op: str, inputs: Array, matrix: Array, offsets: Array | None, is_transposed: bool
) -> tuple[int, ...]:
    """Check that the operands fit, and return `(in, out)`."""
    check_rank(op, "weight", matrix, "in", "out")
    shape = matrix.shape[::-1] if is_transposed else matrix.shape
    check_vector(op, "bias", offsets, shape[1], "an output")
    if inputs.shape[-1:] != shape[:1]:
        raise ValueError(
            f"{op} got input of shape {inputs.shape}, but expected (..., {shape[0]}) to "
            f"match the weight of shape {shape}, which is (in, out). Flatten the input, or "
            "size the weight for its last dim."
        )
    return shape


def bias_grad(backend: Backend, dy: Array, bias: Array | None) -> Array | None:
    return None if bias is None else kernels.channel_sum(backend, dy)


_Saved = tuple[Array, Array, Array | None]


def _weight_grad(backend: Backend, x: Array, dy: Array, is_transposed: bool) -> Array:
    left, right = (dy, x) if is_transposed else (x, dy)
    return kernels.matmul_tn(backend, as_matrix(left), as_matrix(right))


def _linear_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, is_transposed: bool
) -> tuple[Array, _Saved]:
    product = kernels.matmul_nt if is_transposed else kernels.matmul
    y = add_bias(backend, product(backend, as_matrix(x), weight), bias)
    return jnp.reshape(y, (*x.shape[:-1], y.shape[1])), (x, weight, bias)


def _linear_backward(backend: Backend, saved: _Saved, dy: Array, is_transposed: bool) -> _Saved:
    x, weight, bias = saved
    product = kernels.matmul if is_transposed else kernels.matmul_nt
    dx = product(backend, as_matrix(dy), weight).reshape(x.shape)
    return dx, _weight_grad(backend, x, dy, is_transposed), bias_grad(backend, dy, bias)


_linear = Primitive("linear", _linear_forward, _linear_backward)


def lora_linear(x: Array, weight: Array, down: Array, up: Array, is_transposed: bool) -> Array:
    """Return `x @ weight + x @ down @ up` as one product, which writes its result only once."""
    x, weight, down, up = floats("linear", x=x, weight=weight, down=down, up=up)
    d_input, d_output = _linear_shape("linear", x, weight, None, is_transposed)
    check_rank("linear", "down", down, "in", "rank")
    check_shape("linear", "down", down, (d_input, down.shape[1]))
    check_shape("linear", "up", up, (down.shape[1], d_output))
    return _lora_linear(x, weight, down, up, is_transposed=is_transposed)


def _lora_forward(
    backend: Backend, x: Array, weight: Array, down: Array, up: Array, is_transposed: bool
) -> tuple[Array, tuple[Array, ...]]:
    hidden = kernels.matmul(backend, as_matrix(x), down)
    y = kernels.matmul_plus_low_rank(backend, as_matrix(x), weight, hidden, up, is_transposed)
    return y.reshape(*x.shape[:-1], up.shape[1]), (x, weight, down, up, hidden)


def _lora_backward(
    backend: Backend, saved: tuple[Array, ...], dy: Array, is_transposed: bool
) -> tuple[Array, ...]:
    x, weight, down, up, hidden = saved
    rows, dy = as_matrix(x), as_matrix(dy)
    dhidden, dup = _matmul_backward(backend, (hidden, up), dy)
    dx = kernels.matmul_plus_low_rank(backend, dy, weight, dhidden, down.T, not is_transposed)
    dweight = _weight_grad(backend, rows, dy, is_transposed)
    return dx.reshape(x.shape), dweight, kernels.matmul_tn(backend, rows, dhidden), dup


_lora_linear = Primitive("lora_linear", _lora_forward, _lora_backward)


def quantized_linear(
    x: Array, data: Array, scale: Array, down: Array | None = None, up: Array | None = None
) -> Array:
    """Return `x @ dequantized(data, scale).T`, and with an adapter `+ x @ down @ up`.

    Neither pass keeps the weight in floats.
    """
    inputs, scale, down, up = floats("linear", x=x, weight=scale, down=down, up=up)
    return _quantized_linear(inputs, data, scale, down, up)


def _quantized_forward(
    backend: Backend, x: Array, data: Array, scale: Array, down: Any, up: Any
) -> tuple[Array, tuple[Any, ...]]:
    rows = as_matrix(x)
    if down is None:
        hidden, y = None, kernels.quantized_matmul(backend, rows, data, scale)
    else:
        hidden = kernels.matmul(backend, rows, down)
        y = kernels.quantized_matmul_plus_low_rank(backend, rows, data, scale, hidden, up, True)
    return jnp.reshape(y, (*x.shape[:-1], len(data))), (x, data, scale, down, up, hidden)


def _quantized_backward(backend: Backend, saved: tuple[Any, ...], dy: Array) -> tuple[Any, ...]:
    x, data, scale, down, up, hidden = saved
    rows, dy = as_matrix(x), as_matrix(dy)
    dhidden = ddown = dup = None
    if down is not None:
        dhidden, dup = _matmul_backward(backend, (hidden, up), dy)
        ddown, down = kernels.matmul_tn(backend, rows, dhidden), down.T
    dx = kernels.quantized_matmul_plus_low_rank(backend, dy, data, scale, dhidden, down, False)
    levels = unpacked(data).astype(scale.dtype)
    dweight = kernels.matmul_tn(backend, dy, rows).reshape(levels.shape)
    return dx.reshape(x.shape), None, (dweight * levels).sum(2), ddown, dup


_quantized_linear = Primitive("quantized_linear", _quantized_forward, _quantized_backward)
