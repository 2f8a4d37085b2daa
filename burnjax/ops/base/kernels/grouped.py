"""Grouped matrix products: the rows lie in consecutive groups, each with a matrix of its own.

`sizes` counts each group's rows. A negative count is 0, and groups end at the last row. Rows after
the last group belong to none.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base.kernels.general import delay, matmul, matmul_tn
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for
from burnjax.ops.base.kernels.quantized import dequantized


def group_bounds(sizes: Array, rows: int) -> tuple[Array, Array]:
    """Return where each group starts and ends. The rows that have none make one more group."""
    counts = jnp.concatenate([jnp.zeros(1, sizes.dtype), sizes, jnp.full(1, rows, sizes.dtype)])
    bounds = counts.clip(0, rows).cumsum().clip(0, rows)
    return bounds[:-1], bounds[1:]


def _memberships(sizes: Array, rows: int) -> Array:
    """`[groups, rows, 1]`"""
    starts, ends = (x[:-1, None, None] for x in group_bounds(sizes, rows))
    row = jnp.arange(rows)[None, :, None]
    return (starts <= row) & (row < ends)


@shortcut_for(matmul)
@Kernel
def grouped_matmul(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    """`[m, k]` and `[groups, k, n]` give `[m, n]`. A row of no group gives zeros."""

    def step(y: Array, group: Any) -> tuple[Array, None]:
        matrix, is_member = group
        return jnp.where(is_member, matmul(backend, jnp.where(is_member, x, 0), matrix), y), None

    zeros = jnp.zeros_like(x, shape=(x.shape[0], weight.shape[2]))
    return lax.scan(step, zeros, (weight, _memberships(sizes, x.shape[0])))[0]


@shortcut_for(matmul, grouped_matmul)
@Kernel
def grouped_matmul_nt(backend: Backend, x: Array, weight: Array, sizes: Array) -> Array:
    """Likewise for a weight of `[groups, n, k]`."""
    return grouped_matmul(backend, x, weight.mT, sizes)


@shortcut_for(matmul, matmul_tn)
@Kernel
def grouped_matmul_tn(backend: Backend, x: Array, y: Array, sizes: Array) -> Array:
    """`[m, k]` and `[m, n]` give `[groups, k, n]`: `x.T @ y` over each group's rows."""

    def product(is_member: Array) -> Array:
        return matmul_tn(backend, jnp.where(is_member, x, 0), jnp.where(is_member, y, 0))

    products: Array = lax.map(product, _memberships(sizes, x.shape[0]))
    return products


@shortcut_for(matmul, grouped_matmul, grouped_matmul_nt)
@Kernel
def grouped_quantized_matmul(
    backend: Backend, x: Array, data: Array, scale: Array, sizes: Array
) -> Array:
    """As `quantized_matmul`, with a leading dim of groups on `data` and `scale`."""
    return grouped_matmul_nt(backend, x, dequantized(data, delay(backend, scale, x)), sizes)
