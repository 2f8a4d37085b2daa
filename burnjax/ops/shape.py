"""Changes of shape."""

import math
from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import as_array
from burnjax.core.static import Static
from burnjax.ops.arguments import resolve_dim
from burnjax.ops.primitive import Kernel, Primitive

_Shape = tuple[int, ...]


def reshape(x: ArrayLike, shape: Sequence[int]) -> Array:
    """Give `x` a new shape, in which `-1` is inferred and `0` copies that dim of `x`."""
    values = as_array(x, "The input of reshape")
    sizes = [
        values.shape[dim] if size == 0 and dim < values.ndim else size
        for dim, size in enumerate(shape)
    ]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known != 0:
        sizes[sizes.index(-1)] = values.size // known
    if math.prod(sizes) != values.size or any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(
            f"reshape got shape {tuple(shape)} for an array of shape {values.shape}, but expected "
            f"sizes whose product is {values.size}, with at most one -1 to infer."
        )
    return _reshape(values, shape=tuple(sizes))


def flatten(x: ArrayLike, start_dim: int = 0, end_dim: int = -1) -> Array:
    """Merge the dims from `start_dim` to `end_dim`, both included, in row-major order."""
    values = as_array(x, "The input of flatten")
    shape = values.shape or (1,)
    start, end = (resolve_dim("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError(
            f"flatten got start_dim {start_dim} and end_dim {end_dim} for shape {shape}, "
            "but expected the start not to come after the end."
        )
    return _reshape(
        values, shape=(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
    )


@Kernel
def reshaped(backend: Backend, x: Array, shape: _Shape) -> Array:
    return x.reshape(shape)


def _reshape_forward(backend: Backend, x: Array, shape: _Shape) -> tuple[Array, Static[_Shape]]:
    return reshaped(backend, x, shape), Static(x.shape)


def _reshape_backward(
    backend: Backend, original: Static[_Shape], dy: Array, shape: _Shape
) -> tuple[Array]:
    return (reshaped(backend, dy, original.value),)


_reshape = Primitive("reshape", _reshape_forward, _reshape_backward)
