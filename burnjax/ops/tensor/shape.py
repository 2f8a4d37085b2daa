"""Changes of shape and order."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import (
    ANY_KIND,
    Shape,
    check_rank,
    check_shape,
    integer,
    operand,
    promoted,
    resolve_dim,
    sizes,
)
from burnjax.core.backend_registry import Backend
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.shapes import unbroadcast


def reshape(x: ArrayLike, shape: Sequence[int]) -> Array:
    """Give `x` a new shape, in which `-1` is inferred and `0` copies that dim of `x`."""
    values, shape = operand("reshape", x), sizes("reshape", shape, minimum=-1)
    new = [
        values.shape[dim] if size == 0 and dim < values.ndim else size
        for dim, size in enumerate(shape)
    ]
    known = math.prod(size for size in new if size != -1)
    if new.count(-1) == 1 and known != 0:
        new[new.index(-1)] = values.size // known
    if math.prod(new) != values.size or -1 in new:
        raise ValueError(
            f"reshape got shape {shape} for an array of shape {values.shape}, but expected "
            f"sizes whose product is {values.size}, with at most one -1 to infer."
        )
    return with_shape(values, *new)


def with_shape(x: Array, *shape: int) -> Array:
    """Reshape, with a 0 meaning an empty dim."""
    return _reshape(x, shape=shape)


def _reshape_forward(backend: Backend, x: Array, shape: Shape) -> tuple[Array, Static[Shape]]:
    return kernels.reshape(backend, x, shape), Static(x.shape)


def _reshape_backward(
    backend: Backend, old: Static[Shape], dy: Array, shape: Shape
) -> tuple[Array]:
    return (kernels.reshape(backend, dy, old.value),)


_reshape = Primitive("reshape", _reshape_forward, _reshape_backward)


def flatten(x: ArrayLike, start_dim: int = 0, end_dim: int = -1) -> Array:
    """Merge the dims from `start_dim` to `end_dim`, both included, in row-major order."""
    values = operand("flatten", x)
    shape = values.shape or (1,)
    start, end = (resolve_dim("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError(
            f"flatten got start_dim {start_dim} and end_dim {end_dim} for shape {shape}, "
            "but expected the start not to come after the end."
        )
    return with_shape(values, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def squeeze_dim(x: ArrayLike, dim: int) -> Array:
    """Drop `dim`, whose size must be 1."""
    values = operand("squeeze_dim", x)
    dim = resolve_dim("squeeze_dim", dim, values.ndim)
    if values.shape[dim] != 1:
        raise ValueError(
            f"squeeze_dim got dim {dim} of shape {values.shape}, but expected a dim of size 1."
        )
    return with_shape(values, *values.shape[:dim], *values.shape[dim + 1 :])


def unsqueeze_dim(x: ArrayLike, dim: int) -> Array:
    """Add a dim of size 1, which is `dim` of the result."""
    values = operand("unsqueeze_dim", x)
    dim = resolve_dim("unsqueeze_dim", dim, values.ndim + 1)
    return with_shape(values, *values.shape[:dim], 1, *values.shape[dim:])


def unsqueeze(x: ArrayLike, rank: int) -> Array:
    """Add leading dims of size 1 until the rank is `rank`."""
    values = operand("unsqueeze", x)
    added = integer("unsqueeze", "rank", rank, minimum=values.ndim) - values.ndim
    return with_shape(values, *[1] * added, *values.shape)


def expand(x: ArrayLike, shape: Sequence[int]) -> Array:
    """Broadcast `x` to `shape`, in which `-1` copies that dim of `x`, counted from the end."""
    values, shape = operand("expand", x), sizes("expand", shape, minimum=-1)
    added = len(shape) - values.ndim
    old = [1] * added + list(values.shape)
    new = [had if size == -1 else size for had, size in zip(old, shape, strict=False)]
    if (
        added < 0
        or -1 in shape[:added]
        or any(a not in (1, b) for a, b in zip(old, new, strict=True))
    ):
        raise ValueError(
            f"expand got shape {shape} for an array of shape {values.shape}, but expected one "
            "that only adds leading dims and stretches dims of size 1."
        )
    return _expand(values, shape=tuple(new))


def _expand_forward(backend: Backend, x: Array, shape: Shape) -> tuple[Array, Static[Shape]]:
    return run_formula(backend, lambda xp, x: xp.broadcast_to(x, shape), x), Static(x.shape)


def _expand_backward(backend: Backend, old: Static[Shape], dy: Array, shape: Shape) -> tuple[Array]:
    return (unbroadcast(dy, old.value),)


_expand = Primitive("expand", _expand_forward, _expand_backward)


def repeat_dim(x: ArrayLike, dim: int, times: int) -> Array:
    """Tile the whole of `x` along `dim`."""
    values = operand("repeat_dim", x)
    dim, times = (
        resolve_dim("repeat_dim", dim, values.ndim),
        integer("repeat_dim", "times", times, 0),
    )
    copies = expand(unsqueeze_dim(values, dim), (*values.shape[:dim], times, *values.shape[dim:]))
    return flatten(copies, dim, dim + 1)


def permute(x: ArrayLike, axes: Sequence[int]) -> Array:
    """Reorder the dims, so that dim `i` of the result is dim `axes[i]` of `x`."""
    values = operand("permute", x)
    order = _distinct_dims("permute", axes, values.ndim)
    if len(order) != values.ndim:
        raise ValueError(
            f"permute got axes {axes} for shape {values.shape}, but expected all dims."
        )
    return _permute(values, axes=order)


def _distinct_dims(op: str, axes: Sequence[int], rank: int) -> Shape:
    dims = tuple(resolve_dim(op, dim, rank) for dim in sizes(op, axes, minimum=-(2**31)))
    if len(set(dims)) != len(dims):
        raise ValueError(f"{op} got axes {axes}, but expected each dim at most once.")
    return dims


def _permute_forward(backend: Backend, x: Array, axes: Shape) -> tuple[Array, None]:
    return run_formula(backend, lambda xp, x: xp.permute_dims(x, axes), x), None


def _permute_backward(backend: Backend, _: None, dy: Array, axes: Shape) -> tuple[Array]:
    return (dy.transpose([axes.index(dim) for dim in range(len(axes))]),)


_permute = Primitive("permute", _permute_forward, _permute_backward)


def swap_dims(x: ArrayLike, dim1: int, dim2: int) -> Array:
    """Swap two dims."""
    values = operand("swap_dims", x)
    first, second = (resolve_dim("swap_dims", dim, values.ndim) for dim in (dim1, dim2))
    swapped = {first: second, second: first}
    return _permute(values, axes=tuple(swapped.get(dim, dim) for dim in range(values.ndim)))


def transpose(x: ArrayLike) -> Array:
    """Swap the last two dims."""
    values = operand("transpose", x)
    check_rank("transpose", "input", values, "...", "rows", "columns")
    return swap_dims(values, -2, -1)


def flip(x: ArrayLike, axes: Sequence[int]) -> Array:
    """Reverse the order along each of `axes`."""
    values = operand("flip", x)
    return _flip(values, axes=_distinct_dims("flip", axes, values.ndim))


def _flip_forward(backend: Backend, x: Array, axes: Shape) -> tuple[Array, None]:
    return run_formula(backend, lambda xp, x: xp.flip(x, axis=axes), x), None


def _flip_backward(backend: Backend, _: None, dy: Array, axes: Shape) -> tuple[Array]:
    return (jnp.flip(dy, axes),)


_flip = Primitive("flip", _flip_forward, _flip_backward)


def cat(tensors: Sequence[ArrayLike], dim: int) -> Array:
    """Join arrays along `dim`, the only dim in which their sizes may differ."""
    pieces = _pieces("cat", tensors)
    first, dim = pieces[0].shape, resolve_dim("cat", dim, pieces[0].ndim)
    for index, piece in enumerate(pieces):
        expected = (*first[:dim], *(piece.shape[dim : dim + 1] or (1,)), *first[dim + 1 :])
        check_shape("cat", f"tensors[{index}]", piece, expected)
    return _cat(*pieces, dim=dim)


def stack(tensors: Sequence[ArrayLike], dim: int) -> Array:
    """Join arrays of one shape along a new dim, which is `dim` of the result."""
    pieces = _pieces("stack", tensors)
    dim = resolve_dim("stack", dim, pieces[0].ndim + 1)
    for index, piece in enumerate(pieces):
        check_shape("stack", f"tensors[{index}]", piece, pieces[0].shape)
    return _cat(*(unsqueeze_dim(piece, dim) for piece in pieces), dim=dim)


def _pieces(op: str, tensors: Sequence[ArrayLike]) -> list[Array]:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ValueError(f"{op} got {tensors!r:.60}, but expected a list of one or more arrays.")
    return promoted(op, ANY_KIND, **{f"tensors[{at}]": piece for at, piece in enumerate(tensors)})


def _cat_forward(backend: Backend, *pieces: Array, dim: int) -> tuple[Array, Static[Shape]]:
    joined = run_formula(backend, lambda xp, *pieces: xp.concat(pieces, axis=dim), *pieces)
    return joined, Static(tuple(piece.shape[dim] for piece in pieces))


def _cat_backward(backend: Backend, lengths: Static[Shape], dy: Array, dim: int) -> tuple[Any, ...]:
    return tuple(jnp.split(dy, list(itertools.accumulate(lengths.value[:-1])), dim))


_cat = Primitive("cat", _cat_forward, _cat_backward)
