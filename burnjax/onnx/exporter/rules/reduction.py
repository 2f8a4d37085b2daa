"""JAX's reductions."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from burnjax.onnx.exporter.builder import UnsupportedError, Value
from burnjax.onnx.exporter.converter import PRIMITIVE_RULES, Converter, rule

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def _reduce(g: Converter, x: Value, *, op: str, is_logical: bool, axes: Any, **_: Any) -> Value:
    if not axes:
        return x
    if x.dtype != bool:
        if is_logical:
            raise UnsupportedError("a bitwise reduction of integers")
        return g(op, x, g.ints(axes), keepdims=0)
    counts = g(op, g.cast(x, np.int32), g.ints(axes), keepdims=0)
    return g("Greater", counts, g.constant(0, np.int32))


for _name, _op in _REDUCTIONS.items():
    PRIMITIVE_RULES[f"reduce_{_name}"] = functools.partial(
        _reduce, op=f"Reduce{_op}", is_logical=_name in ("or", "and")
    )


def _arg_extreme(g: Converter, x: Value, *, op: str, axes: Any, index_dtype: Any) -> Value:
    x = g.cast(x, np.int32) if x.dtype == bool else x
    return g.cast(g(op, x, axis=int(axes[0]), keepdims=0), index_dtype)


PRIMITIVE_RULES["argmax"] = functools.partial(_arg_extreme, op="ArgMax")
PRIMITIVE_RULES["argmin"] = functools.partial(_arg_extreme, op="ArgMin")


@rule(PRIMITIVE_RULES, "cumsum")
def cumsum(g: Converter, x: Value, *, axis: int, reverse: bool) -> Value:
    return g("CumSum", x, g.scalar(axis), reverse=int(reverse))


def _running(g: Converter, x: Value, *, axis: int, reverse: bool, pick: Any) -> list[Value]:
    """ONNX has no running maximum or minimum, so it becomes a Scan."""

    def step(best: Any, row: Any) -> tuple[Any, Any]:
        best = pick(best, row)
        return best, best

    def scanned(x: Any) -> Any:
        rows = jnp.moveaxis(x, axis, 0)
        _, running = lax.scan(step, rows[-1 if reverse else 0], rows, reverse=reverse)
        return jnp.moveaxis(running, 0, axis)

    return g.inline(scanned, x)


PRIMITIVE_RULES["cummax"] = functools.partial(_running, pick=lax.max)
PRIMITIVE_RULES["cummin"] = functools.partial(_running, pick=lax.min)
