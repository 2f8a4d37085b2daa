"""Checks that ops share. Each error names the op, what it got and what it expected."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from burnjax.core.dtypes import Kind, as_array, describe, is_float, kind_of
from burnjax.core.errors import suggest

Kinds = tuple[Kind, ...]
Shape = tuple[int, ...]

FLOATS: Kinds = ("float",)
NUMBERS: Kinds = ("float", "int")
ANY_KIND: Kinds = ("float", "int", "bool")

_EXAMPLE_DTYPE = {"float": "float32", "int": "int32", "bool": "bool"}


def operand(op: str, value: ArrayLike, kinds: Kinds = ANY_KIND, name: str = "x") -> Array:
    array = as_array(value, f"The {name} of {op}")
    if kind_of(array.dtype) not in kinds:
        raise TypeError(
            f"{op} got {name} of {describe(array)}, but expected "
            f"{' or '.join(f'{kind}s' for kind in kinds)}. "
            f"Convert it with ops.cast({name}, '{_EXAMPLE_DTYPE[kinds[0]]}')."
        )
    return array


def promoted(op: str, kinds: Kinds, **operands: ArrayLike | None) -> list[Any]:
    """Return the operands as arrays of their common dtype. None stays None."""
    arrays = {
        name: value if type(value) in (int, float) else operand(op, value, name=name)
        for name, value in operands.items()
        if value is not None
    }
    dtype = jnp.result_type(*arrays.values())  # A Python number adapts to the arrays beside it.
    for name, value in arrays.items():
        if not isinstance(value, Array):
            arrays[name] = scalar_of(op, name, value, dtype)
        elif value.dtype != dtype:
            arrays[name] = value.astype(dtype)
    return [operand(op, arrays[name], kinds, name) if name in arrays else None for name in operands]


def floats(op: str, **operands: ArrayLike | None) -> list[Any]:
    """Like `promoted`, but raw integer pixels do not pass for floats beside a float weight."""
    checked = {
        name: None if value is None else operand(op, value, FLOATS, name)
        for name, value in operands.items()
    }
    return promoted(op, FLOATS, **checked)


def broadcast_shape(op: str, *arrays: Array) -> Shape:
    try:
        return tuple(jnp.broadcast_shapes(*(array.shape for array in arrays)))
    except (ValueError, TypeError):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(
            f"{op} got shapes {shapes}, but expected shapes that broadcast: counted from the "
            "last dim, sizes must be equal or 1."
        ) from None


def check_shape(op: str, name: str, array: Array, expected: Sequence[int]) -> None:
    if array.shape != tuple(expected):
        raise ValueError(f"{op} got {name} of shape {array.shape}, but expected {tuple(expected)}.")


def check_rank(op: str, name: str, array: Array, *dims: str) -> None:
    """Check against names for the dims, among which `"..."` stands for any number of dims."""
    if array.ndim < len(dims) - 1 if "..." in dims else array.ndim != len(dims):
        raise ValueError(
            f"{op} got {name} of shape {array.shape}, but expected ({', '.join(dims)})."
        )


def check_vector(op: str, name: str, array: Array | None, length: int, each: str) -> None:
    if array is not None and array.shape != (length,):
        raise ValueError(
            f"{op} got {name} of shape {array.shape}, but expected ({length},): one value {each}."
        )


def check_channels(op: str, x: Array, channels: int, source: str) -> None:
    """Check dim 1 of `x` against the number of channels that `source` calls for."""
    if x.shape[1] != channels:
        fix = "Channels come first: try jnp.moveaxis(x, -1, 1)."
        raise ValueError(
            f"{op} got input of shape {x.shape}, but expected {channels} channels on dim 1, to "
            f"match {source}. "
            + (fix if x.shape[-1] == channels else f"Size the weights for {x.shape[1]} channels.")
        )


def check_choice(op: str, name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{op} has no {name} {value!r}. {suggest(value, choices)}")


def integer(op: str, name: str, value: Any, minimum: float = -math.inf) -> int:
    if isinstance(value, bool | Tracer) or not hasattr(value, "__index__"):
        raise TypeError(f"{op} got {name}={value!r}, but expected a static integer.")
    if value < minimum:
        raise ValueError(f"{op} got {name}={value}, but expected at least {minimum}.")
    return operator.index(value)


def sizes(op: str, shape: int | Sequence[int], minimum: int = 0) -> Shape:
    """Check a shape, in which symbolic sizes pass as they are."""
    given = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    return tuple(
        size if hasattr(size, "dimension_as_value") else integer(op, "a size", size, minimum)
        for size in given
    )


def resolve_dim(op: str, dim: int, rank: int) -> int:
    """Return `dim` counted from the front."""
    dim = integer(op, "dim", dim)
    if not -rank <= dim < rank:
        expected = f"one from {-rank} to {rank - 1}" if rank else "an array that has a dim"
        raise ValueError(f"{op} got dim {dim}, but expected {expected}.")
    return dim % rank


def scalar(
    op: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> ArrayLike:
    """Check a number that may be traced. Its range can be checked only if it is not."""
    _check_single(op, name, value)
    if isinstance(value, Tracer):
        return value
    if not low <= value <= high:
        raise ValueError(f"{op} got {name}={value}, but expected a number from {low} to {high}.")
    return float(value)


def scalar_of(op: str, name: str, value: Any, dtype: DTypeLike) -> Array:
    """Convert a number, which may be traced, to a dtype. An integer dtype must hold it exactly."""
    _check_single(op, name, value)
    if isinstance(value, Tracer):
        fits = kind_of(dtype) == "float" or not is_float(value)
    elif kind_of(dtype) == "float":
        fits, value = True, float(value) if isinstance(value, int) else value
    elif kind_of(dtype) == "bool":
        value = np.asarray(value).item()
        fits = value in (0, 1)
    else:
        value, limits = np.asarray(value).item(), np.iinfo(np.dtype(dtype))
        fits = limits.min <= value <= limits.max and value == int(value)
    if not fits:
        shown = f"a traced {value.dtype}" if isinstance(value, Tracer) else value
        raise ValueError(
            f"{op} got {shown} for {name}, which {jnp.dtype(dtype)} cannot hold. "
            "Use a wider dtype or floats, with ops.cast."
        )
    with np.errstate(over="ignore"):  # A fill of -1e9 is meant to be -inf in float16.
        return jnp.asarray(value, dtype)


def _check_single(op: str, name: str, value: Any) -> None:
    if not isinstance(value, int | float | np.generic) and getattr(value, "shape", None) != ():
        raise TypeError(f"{op} got {describe(value):.60} for {name}, but expected one number.")


def lengths_of(op: str, name: str, lengths: ArrayLike, *, batch: int, maximum: int) -> Array:
    array = operand(op, lengths, ("int",), name)
    check_vector(op, name, array, batch, "a row")
    require(
        op, name, array, (array >= 0) & (array <= maximum), f"0 to {maximum}, the padded length"
    )
    return array


def require(op: str, name: str, values: Array, is_valid: Array, expected: str) -> None:
    """Raise if a value is known to be invalid. A traced one must give NaN instead."""
    if not isinstance(is_valid, Tracer) and not is_valid.all():
        wrong = np.asarray(lax.stop_gradient(values))[~np.asarray(is_valid)][0]
        raise ValueError(f"{op} got {wrong} in {name}, but expected {expected}.")
