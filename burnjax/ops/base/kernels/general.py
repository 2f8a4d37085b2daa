"""The kernels that all families of ops use."""

from collections.abc import Callable
from typing import Any

from jax import Array

from burnjax.core import Backend
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for
from burnjax.ops.base.layout import ImageLayout
from burnjax.ops.base.namespace import JAX_NAMESPACE

Formula = Callable[..., Any]


@Kernel
def run_formula(
    backend: Backend, formula: Formula, /, *arrays: Array | None, **options: Any
) -> Any:
    """Return `formula(xp, *arrays, **options)`. `xp` follows the array API standard."""
    return formula(JAX_NAMESPACE, *arrays, **options)


@Kernel
def matmul(backend: Backend, x: Array, y: Array) -> Array:
    """`[..., m, k]` and `[..., k, n]` of one dtype give `[..., m, n]`. Leading dims broadcast."""
    product: Array = run_formula(backend, lambda xp, x, y: xp.matmul(x, y), x, y)
    return product


@shortcut_for(matmul)
@Kernel
def matmul_nt(backend: Backend, x: Array, y: Array) -> Array:
    """`[..., m, k]` and `[..., n, k]`, with equal leading dims, give `x @ y.mT`."""
    return matmul(backend, x, y.mT)


@shortcut_for(matmul)
@Kernel
def matmul_tn(backend: Backend, x: Array, y: Array) -> Array:
    """`[..., k, m]` and `[..., k, n]`, with equal leading dims, give `x.mT @ y`."""
    return matmul(backend, x.mT, y)


@shortcut_for(matmul, matmul_nt)
@Kernel
def matmul_plus_low_rank(
    backend: Backend, x: Array, y: Array, u: Array, v: Array, transposes_y: bool
) -> Array:
    """Return `x @ y + u @ v`, or `x @ y.T + u @ v`, for matrices. `u` has few columns."""
    products = (matmul_nt if transposes_y else matmul)(backend, x, y), matmul(backend, u, v)
    total: Array = run_formula(backend, lambda xp, full, low_rank: full + low_rank, *products)
    return total


@Kernel
def channel_sum(backend: Backend, x: Array) -> Array:
    """Sum `[..., channels]` to `[channels]`, as a bias's gradient does."""
    return x.sum(range(x.ndim - 1))


@Kernel
def reshape(backend: Backend, x: Array, shape: tuple[int, ...]) -> Array:
    """Give `x` another shape, in row-major order."""
    result: Array = run_formula(backend, lambda xp, x: xp.reshape(x, shape), x)
    return result


@Kernel
def image_layout(backend: Backend) -> ImageLayout:
    """Say where pools, BatchNorm and elementwise ops have an image's channels."""
    return ImageLayout(has_channels_last=False)


@Kernel
def delay(backend: Backend, x: Array, until: Array) -> Array:
    """Return `x`. What is computed from the result should not be computed before `until`."""
    return x


def add_bias(backend: Backend, y: Array, bias: Array | None) -> Array:
    return y if bias is None else run_formula(backend, lambda xp, y, bias: y + bias, y, bias)
