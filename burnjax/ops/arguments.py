"""Checks that ops share. Each error names the op, what it got and what it expected."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax.core.dtypes import as_array, describe, is_float


def floats(op: str, **operands: ArrayLike | None) -> list[Any]:
    """Return the operands as arrays of their common float dtype. None stays None."""
    arrays = {
        name: as_array(operand, f"The {name} of {op}")
        for name, operand in operands.items()
        if operand is not None
    }
    for name, array in arrays.items():
        if not is_float(array):
            raise TypeError(
                f"{op} got {name} of {describe(array)}, but expected floats. "
                f"Convert it with {name}.astype('float32')."
            )
    dtype = jnp.result_type(*arrays.values())
    return [arrays[name].astype(dtype) if name in arrays else None for name in operands]


def check_rank(op: str, name: str, array: Array, *dims: str) -> None:
    if array.ndim != len(dims):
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


def integer(op: str, name: str, value: Any) -> int:
    if isinstance(value, bool | Tracer) or not hasattr(value, "__index__"):
        raise TypeError(f"{op} got {name}={value!r}, but expected a static integer.")
    return operator.index(value)


def resolve_dim(op: str, dim: int, rank: int) -> int:
    """Return `dim` counted from the front."""
    dim = integer(op, "dim", dim)
    if not -rank <= dim < rank:
        expected = f"one from {-rank} to {rank - 1}" if rank else "an array with a dim"
        raise ValueError(
            f"{op} got dim {dim} for an array of rank {rank}, but expected {expected}."
        )
    return dim % rank


def scalar(op: str, name: str, value: ArrayLike, low: float, high: float) -> Any:
    """Check a number that may be traced. Its range can be checked only if it is not."""
    if np.ndim(value) != 0 or not (isinstance(value, Tracer) or low <= value <= high):  # type: ignore[operator]
        raise ValueError(f"{op} got {name}={value}, but expected one number from {low} to {high}.")
    return value if isinstance(value, Tracer) else float(value)  # type: ignore[arg-type]
