"""If, Loop and Scan. A subgraph comes as a function from its inputs to a list of its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from burnjax.onnx.importer.registry import Ints, Tensor, namespace, op, to_jax

_Subgraph = Callable[..., list[Tensor]]


def _arrays(values: Sequence[Tensor]) -> list[Array]:
    return [to_jax(x) for x in values]


@op("If", is_foldable=False)
def if_(condition: Any, *, then_branch: _Subgraph, else_branch: _Subgraph) -> list[Tensor]:
    if not isinstance(condition, Tracer):
        return then_branch() if condition.item() else else_branch()
    chosen: list[Tensor] = lax.cond(
        condition.reshape(()), lambda: _arrays(then_branch()), lambda: _arrays(else_branch())
    )
    return chosen


@op("Loop", is_foldable=False)
def loop(count: Any = None, condition: Any = None, *state: Any, body: _Subgraph) -> list[Tensor]:
    """It is unrolled for as long as its end is known at trace time."""
    going = np.array(True) if condition is None else condition
    carried, rows = list(state), list[list[Tensor]]()
    while not isinstance(count, Tracer) and not isinstance(going, Tracer):
        if not going.item() or (count is not None and len(rows) >= count.item()):
            return [*carried, *(namespace(*x).stack(x) for x in zip(*rows, strict=True))]
        again, *results = body(np.array(len(rows)), going, *carried)
        going, carried = going if condition is None else again, results[: len(state)]
        rows.append(results[len(state) :])

    def goes_on(values: list[Array]) -> Array:
        return values[1].reshape(()) & (count is None or values[0] < count.reshape(()))

    def step(values: list[Array]) -> list[Array]:
        again, *results = _arrays(body(*values))
        if len(results) > len(state):
            raise ValueError(
                "its number of steps depends on the values of an input, and decides a shape. Such "
                "a data-dependent shape cannot be traced: call the model outside jit and grad."
            )
        return [
            values[0] + 1,
            values[1] if condition is None else again.reshape(going.shape),
            *results,
        ]

    return lax.while_loop(goes_on, step, _arrays([np.array(len(rows)), going, *carried]))[2:]


@op("Scan", is_foldable=False)
def scan(
    *inputs: Array,
    body: _Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Array]:
    count = len(inputs) - num_scan_inputs

    def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _arrays(body(*state, *row))
        return results[:count], results[count:]

    def each(arrays: Sequence[Array], axes: Ints, backwards: Ints) -> Any:
        zeros = (0,) * len(arrays)
        return zip(arrays, axes or zeros, [1 - 2 * x for x in backwards or zeros], strict=True)

    scanned = each(inputs[count:], scan_input_axes, scan_input_directions)
    state, rows = lax.scan(
        step, list(inputs[:count]), [jnp.moveaxis(x, axis, 0)[::way] for x, axis, way in scanned]
    )
    stacked = each(rows, scan_output_axes, scan_output_directions)
    return [*state, *(jnp.moveaxis(x[::way], 0, axis) for x, axis, way in stacked)]
