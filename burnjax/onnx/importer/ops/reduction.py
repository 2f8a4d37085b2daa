"""Reductions and running totals."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.registry import (
    Flag,
    Ints,
    Static,
    Tensor,
    arg_extreme,
    ints,
    namespace,
    op,
)


def _limits(x: Tensor) -> tuple[Any, Any]:
    """What the maximum and the minimum of no values are."""
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_float(x) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": lambda x, **how: x.sum(**how),
    "ReduceProd": lambda x, **how: x.prod(**how),
    "ReduceMean": lambda x, **how: x.mean(**how),
    "ReduceMax": lambda x, **how: x.max(**how, initial=_limits(x)[0]),
    "ReduceMin": lambda x, **how: x.min(**how, initial=_limits(x)[1]),
    "ReduceSumSquare": lambda x, **how: (x * x).sum(**how),
    "ReduceL1": lambda x, **how: abs(x).sum(**how),
    "ReduceL2": lambda x, **how: namespace(x).sqrt((x * x).sum(**how)),
    "ReduceLogSum": lambda x, **how: namespace(x).log(x.sum(**how)),
    "ReduceLogSumExp": jax.nn.logsumexp,
}


def _reduce(
    reduction: Callable[..., Tensor],
    x: Tensor,
    dims: Static | None = None,
    *,
    axes: Ints = (),  # An input from opset 18 on.
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
) -> Tensor:
    axes = axes if dims is None else ints(dims)
    wide = x.astype(np.float32) if is_float(x) and x.dtype.itemsize < 4 else x
    y = reduction(
        wide, axis=axes if axes or noop_with_empty_axes else None, keepdims=bool(keepdims)
    )
    return namespace(x).asarray(y).astype(x.dtype)


for _name, _reduction in _REDUCTIONS.items():
    op(_name)(functools.partial(_reduce, _reduction))


def _arg_extreme(
    method: str, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Tensor:
    x = namespace(x).flip(x, axis) if select_last_index else x
    found = arg_extreme(method, x, axis, bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _cumulative(
    method: str, x: Array, axis: Static, *, exclusive: Flag = 0, reverse: Flag = 0
) -> Array:
    dim = axis.item()
    x = jnp.flip(x, dim) if reverse else x
    y = getattr(jnp, method)(x, axis=dim, dtype=x.dtype, include_initial=bool(exclusive))
    y = jax.lax.slice_in_dim(y, 0, x.shape[dim], axis=dim)
    return jnp.flip(y, dim) if reverse else y


op("ArgMax")(functools.partial(_arg_extreme, "argmax"))
op("ArgMin")(functools.partial(_arg_extreme, "argmin"))
op("CumSum")(functools.partial(_cumulative, "cumulative_sum"))
op("CumProd")(functools.partial(_cumulative, "cumulative_prod"))
