"""The loop of a standard LSTM, whose rule leaves the weight's gradient to one product after it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.layout import channel_sum
from burnjax.ops.base.namespace import Namespace
from burnjax.ops.base.primitive import Primitive, run_formula
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.matmul import as_matrix, matrix_product


def lstm_steps(
    projected: Array,
    weight: Array,
    bias: ArrayLike,
    cell: Array,
    hidden: Array,
    is_real: Array | None,
    *,
    reverse: bool,
) -> tuple[Array, Array, Array]:
    """Return the hidden state of each step, and the last cell and hidden state.

    `projected` is `[steps, batch, 4 * width]`, in the order input, forget, output and candidate.
    Where the `[steps, batch, 1]` mask `is_real` is false, a step gives zeros and changes nothing.
    """
    bias = jnp.broadcast_to(jnp.asarray(bias, projected.dtype), weight.shape[1:])
    arrays = (cast(x, projected.dtype) for x in (projected, weight, bias, cell, hidden))
    return _lstm(*arrays, is_real, reverse=reverse)


def _activated(xp: Namespace, z: Any) -> Any:
    # sigmoid(z) = (1 + tanh(z / 2)) / 2, so one loop serves the three gates and the candidate.
    half = xp.astype(xp.where(xp.arange(z.shape[1]) < 3 * (z.shape[1] // 4), 0.5, 1.0), z.dtype)
    return 1 - half + half * xp.tanh(half * z)


def _lstm_cell(xp: Namespace, gates: Any, old_cell: Any) -> tuple[Any, Any, Any]:
    """Return the cell, the hidden state, and all that the backward pass will multiply by."""
    width = old_cell.shape[1]
    i, f, o, g = (gates[:, at * width : (at + 1) * width] for at in range(4))
    cell = f * old_cell + i * g
    tanh_c = xp.tanh(cell)
    by_gate = [
        g * i * (1 - i),
        old_cell * f * (1 - f),
        tanh_c * o * (1 - o),  # Of the hidden state. The other three are of the cell.
        i * (1 - g * g),
    ]
    return (
        cell,
        o * tanh_c,
        (xp.stack(by_gate, axis=1), o * (1 - tanh_c * tanh_c), f),
    )


def _lstm_cell_rule(xp: Namespace, dcell: Any, dhidden: Any, *slopes: Any) -> tuple[Any, Any]:
    """Return the cotangents of the gates before their activation, and of the old cell."""
    by_gate, by_cell, by_old_cell = slopes
    dcell = dcell + dhidden * by_cell
    upstream = xp.where(xp.arange(4)[:, None] == 2, dhidden[:, None], dcell[:, None])
    return xp.reshape(upstream * by_gate, (dcell.shape[0], 4 * dcell.shape[1])), dcell * by_old_cell


def _if_real(real: Array | None, new: Any, otherwise: Any) -> Any:
    return new if real is None else jax.tree.map(lambda a, b: jnp.where(real, a, b), new, otherwise)


def _lstm_forward(backend: Backend, *arrays: Any, reverse: bool) -> tuple[Any, Any]:
    projected, weight, bias, *first, is_real = arrays

    def step(old: list[Array], inputs: Any) -> tuple[Any, Any]:
        z, real = inputs
        gates = run_formula(backend, _activated, z + bias + matrix_product(backend, old[1], weight))
        *new, slopes = run_formula(backend, _lstm_cell, gates, old[0])
        return _if_real(real, new, old), (_if_real(real, new[1], 0), old[1], slopes)

    last, (sequence, *kept) = lax.scan(step, first, (projected, is_real), reverse=reverse)
    return (sequence, *last), (weight, is_real, *kept)


def _lstm_backward(backend: Backend, saved: Any, cotangents: Any, reverse: bool) -> Any:
    (weight, is_real, old_hiddens, slopes), (dsequence, *dlast) = saved, cotangents
    turned = weight.T + dependent_zero(dsequence)  # A real copy, which the product reads faster.

    def step(dnew: list[Array], inputs: Any) -> tuple[Any, Array]:
        dy, real, slopes = inputs
        dz, dcell = run_formula(backend, _lstm_cell_rule, dnew[0], dnew[1] + dy, *slopes)
        dold = [dcell, matrix_product(backend, dz, turned)]
        return _if_real(real, dold, dnew), _if_real(real, dz, 0)

    dfirst, dz = lax.scan(step, dlast, (dsequence, is_real, slopes), reverse=not reverse)
    dweight = matrix_product(backend, as_matrix(old_hiddens).T, as_matrix(dz))
    return dz, dweight, channel_sum(dz), *dfirst, None


_lstm: Primitive[tuple[Array, Array, Array]] = Primitive("lstm", _lstm_forward, _lstm_backward)
