"""Taking and replacing regular parts of an array. No dim is ever dropped."""

import builtins
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import (
    ANY_KIND,
    Shape,
    check_shape,
    integer,
    operand,
    promoted,
    resolve_dim,
    sizes,
)
from burnjax.core.backend_registry import Backend
from burnjax.core.static import Static
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.shape import cat, flip

Ranges = Sequence[Sequence[int | None] | builtins.slice]
_Picks = tuple[range | None, ...]  # For each leading dim, the rising positions taken. None is all.


def slice(x: ArrayLike, ranges: Ranges) -> Array:
    """Take one range of each leading dim: `(start, end)`, `(start, end, step)` or a `slice`.

    Bounds may count from the end, and are clamped. A tuple with a negative step walks
    `[start, end)` backwards from `end - 1`. A Python `slice` keeps its Python meaning.
    """
    values = operand("slice", x)
    picks, backwards = _resolve("slice", ranges, values.shape)
    part = _slice(values, picks=picks)
    return flip(part, backwards) if backwards else part


def slice_assign(x: ArrayLike, ranges: Ranges, values: ArrayLike) -> Array:
    """Return `x` with `values` in place of `slice(x, ranges)`."""
    whole, part = promoted("slice_assign", ANY_KIND, x=x, values=values)
    picks, backwards = _resolve("slice_assign", ranges, whole.shape)
    check_shape("slice_assign", "values", part, [*map(len, picks), *whole.shape[len(picks) :]])
    return _assign(whole, flip(part, backwards) if backwards else part, picks=picks)


index, index_assign = slice, slice_assign  # Burn's older names.


def _resolve(op: str, ranges: Ranges, shape: Shape) -> tuple[tuple[range, ...], list[int]]:
    """Return the positions in rising order, and the dims that are to be walked backwards."""
    if not isinstance(ranges, list | tuple) or len(ranges) > len(shape):
        raise ValueError(
            f"{op} got ranges {ranges!r} for shape {shape}, but expected a list with at most "
            "one range a dim."
        )
    walks = [_walk(op, entry, length) for entry, length in zip(ranges, shape, strict=False)]
    rising = tuple(walk[:: 1 if walk.step > 0 else -1] or range(0) for walk in walks)
    return rising, [dim for dim, walk in enumerate(walks) if walk.step < 0]


def _walk(op: str, entry: Any, length: int) -> range:
    is_slice = isinstance(entry, builtins.slice)
    parts = (entry.start, entry.stop, entry.step) if is_slice else entry
    if not isinstance(parts, list | tuple) or len(parts) not in (2, 3) or 0 in parts[2:]:
        raise ValueError(
            f"{op} got the range {entry!r}, but expected (start, end), (start, end, step) or a "
            "slice, with a step other than 0."
        )
    start, end, step = (
        None if part is None else integer(op, "a bound", part) for part in (*parts, None)[:3]
    )
    return range(length)[start:end:step] if is_slice else range(length)[start:end][::step]


def _as_slices(picks: _Picks) -> tuple[builtins.slice, ...]:
    return tuple(
        builtins.slice(None) if pick is None else builtins.slice(pick.start, pick.stop, pick.step)
        for pick in picks
    )


def _slice_forward(backend: Backend, x: Array, picks: _Picks) -> tuple[Array, Static[Shape]]:
    return run_formula(backend, lambda xp, x: x[_as_slices(picks)], x), Static(x.shape)


def _slice_backward(
    backend: Backend, shape: Static[Shape], dy: Array, picks: _Picks
) -> tuple[Array]:
    amounts = [(0, 0, 0)] * dy.ndim
    for dim, pick in enumerate(picks):
        if pick is not None:
            after = shape.value[dim] - (pick[-1] + 1 if pick else pick.start)
            amounts[dim] = (pick.start, after, pick.step - 1)
    return (lax.pad(dy, dy.dtype.type(0), amounts),)


_slice = Primitive("slice", _slice_forward, _slice_backward)


def _assign_forward(backend: Backend, x: Array, values: Array, picks: _Picks) -> tuple[Array, None]:
    return run_formula(
        backend, lambda xp, x, new: xp.assign(x, _as_slices(picks), new), x, values
    ), None


def _assign_backward(backend: Backend, _: None, dy: Array, picks: _Picks) -> tuple[Array, Array]:
    return dy.at[_as_slices(picks)].set(0), dy[_as_slices(picks)]


_assign = Primitive("slice_assign", _assign_forward, _assign_backward)


def narrow(x: ArrayLike, dim: int, start: int, length: int) -> Array:
    """Take `length` positions of `dim`, from `start` on."""
    values = operand("narrow", x)
    dim = resolve_dim("narrow", dim, values.ndim)
    start, length = integer("narrow", "start", start, 0), integer("narrow", "length", length, 0)
    if start + length > values.shape[dim]:
        raise ValueError(
            f"narrow got start={start} and length={length}, but expected them to fit the "
            f"{values.shape[dim]} positions of dim {dim} in shape {values.shape}."
        )
    return _slice(values, picks=(*[None] * dim, range(start, start + length)))


def split(x: ArrayLike, split_size: int, dim: int) -> list[Array]:
    """Cut `dim` into pieces of `split_size`, of which the last may be shorter."""
    values = operand("split", x)
    length = values.shape[resolve_dim("split", dim, values.ndim)]
    starts = range(0, max(length, 1), integer("split", "split_size", split_size, 1))
    return [narrow(values, dim, start, min(split_size, length - start)) for start in starts]


def chunk(x: ArrayLike, chunks: int, dim: int) -> list[Array]:
    """Cut `dim` into pieces of `ceil(size / chunks)`. There may be fewer than `chunks`."""
    values = operand("chunk", x)
    length = values.shape[resolve_dim("chunk", dim, values.ndim)]
    return split(values, max(-(-length // integer("chunk", "chunks", chunks, 1)), 1), dim)


def roll(x: ArrayLike, shifts: int | Sequence[int], dims: int | Sequence[int]) -> Array:
    """Rotate each of `dims`, so that position `shift` comes first.

    This is Burn's direction, and the opposite of NumPy's and PyTorch's.
    """
    values = operand("roll", x)
    shifts, dims = (sizes("roll", each, minimum=-(2**63)) for each in (shifts, dims))
    if len(shifts) != len(dims):
        raise ValueError(f"roll got shifts {shifts} and dims {dims}, but expected one shift a dim.")
    for shift, dim in zip(shifts, dims, strict=True):
        length = values.shape[resolve_dim("roll", dim, values.ndim)]
        first = shift % max(length, 1)
        values = cat(
            [narrow(values, dim, first, length - first), narrow(values, dim, 0, first)], dim
        )
    return values
