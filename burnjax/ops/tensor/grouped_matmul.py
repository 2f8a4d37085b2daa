"""The grouped matrix product, which a mixture of experts is built on."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import check_rank, check_vector, floats, operand, require
from burnjax.core.backend_registry import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.quantized import dequantized, unpacked
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.indexing import mask_fill


def grouped_matmul(x: ArrayLike, weight: ArrayLike, group_sizes: ArrayLike) -> Array:
    """Multiply each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Its cost follows the rows, and not the number of groups. An empty group's matrix is not read.

    Args:
        x: `[rows, in]`, sorted by group.
        weight: `[groups, in, out]`.
        group_sizes: `[groups]`: how many rows each has. Rows after the last group give zeros.
            A negative size, or more rows than there are, raises, or gives NaN under jit.

    >>> weight = jnp.array([[[1.0]], [[10.0]], [[100.0]]])
    >>> ops.grouped_matmul(jnp.ones((4, 1)), weight, jnp.array([2, 0, 1]))[:, 0].tolist()
    [1.0, 1.0, 100.0, 0.0]
    """
    rows, matrices = floats("grouped_matmul", x=x, weight=weight)
    check_rank("grouped_matmul", "weight", matrices, "groups", "in", "out")
    sizes, fit = checked_group_sizes(rows, group_sizes, *matrices.shape[:2])
    return mask_fill(grouped_linear(rows, matrices, sizes, is_transposed=False), ~fit, jnp.nan)


def grouped_linear(x: Array, weight: Array, sizes: Array, is_transposed: bool) -> Array:
    """For checked sizes. With `is_transposed`, the weight is `[groups, out, in]`."""
    x, weight = floats("grouped_matmul", x=x, weight=weight)
    return _grouped(x, weight, sizes, is_transposed=is_transposed)


def checked_group_sizes(
    x: Array, group_sizes: ArrayLike, groups: int, d_input: int
) -> tuple[Array, Array]:
    """Return them as int32, and whether they fit the rows."""
    op = "grouped_matmul"
    if x.shape[1:] != (d_input,):
        raise ValueError(
            f"{op} got input of shape {x.shape}, but expected (rows, {d_input}) to match the "
            "weight. Flatten any leading dims into the rows."
        )
    sizes, rows = operand(op, group_sizes, ("int",), "group_sizes"), x.shape[0]
    check_vector(op, "group_sizes", sizes, groups, "a matrix of the weight")
    sizes = sizes.astype(jnp.promote_types(sizes.dtype, jnp.int32))
    totals = sizes.cumsum()  # The first total that is too large has not yet overflowed.
    is_size, has_room = (sizes >= 0) & (sizes <= rows), totals <= rows
    require(op, "group_sizes", sizes, is_size, f"sizes from 0 to the input's {rows} rows")
    require(op, "the sum of group_sizes", totals, has_room, f"at most the input's {rows} rows")
    return sizes.astype(jnp.int32), (is_size & has_room).all()


_Saved = tuple[Array, ...]


def _forward(
    backend: Backend, x: Array, weight: Array, sizes: Array, is_transposed: bool
) -> tuple[Array, _Saved]:
    product = kernels.grouped_matmul_nt if is_transposed else kernels.grouped_matmul
    return product(backend, x, weight, sizes), (x, weight, sizes)


def _backward(
    backend: Backend, saved: _Saved, dy: Array, is_transposed: bool
) -> tuple[Array, Array, None]:
    x, weight, sizes = saved
    left, right = (dy, x) if is_transposed else (x, dy)
    dx, _ = _forward(backend, dy, weight, sizes, not is_transposed)
    return dx, kernels.grouped_matmul_tn(backend, left, right, sizes), None


_grouped = Primitive("grouped_matmul", _forward, _backward)


def grouped_quantized_linear(x: Array, data: Array, scale: Array, sizes: Array) -> Array:
    """`grouped_linear` with `dequantized(data, scale)`, which neither pass keeps."""
    x, scale = floats("grouped_matmul", x=x, weight=scale)
    return _quantized(x, data, scale, sizes)


def _quantized_forward(
    backend: Backend, x: Array, data: Array, scale: Array, sizes: Array
) -> tuple[Array, _Saved]:
    return kernels.grouped_quantized_matmul(backend, x, data, scale, sizes), (x, data, scale, sizes)


def _quantized_backward(
    backend: Backend, saved: _Saved, dy: Array
) -> tuple[Array, None, Array, None]:
    x, data, scale, sizes = saved
    weight = dequantized(data, kernels.delay(backend, scale, dy))
    dx, dweight, _ = _backward(backend, (x, weight, sizes), dy, is_transposed=True)
    levels = unpacked(data).astype(scale.dtype)
    return dx, None, (dweight.reshape(levels.shape) * levels).sum(3), None


_quantized = Primitive("grouped_quantized_linear", _quantized_forward, _quantized_backward)
