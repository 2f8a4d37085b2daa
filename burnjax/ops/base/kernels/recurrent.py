"""The loops of a standard LSTM and GRU.

An LSTM's gates are in the order input, forget, output and candidate, and a GRU's in the order
update, reset and new.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.general import channel_sum, delay, matmul, matmul_tn, run_formula
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.shapes import as_matrix


class LstmInputs(NamedTuple):
    projected: Array  # `[steps, batch, 4 * width]`: the input's part of each gate.
    weight: Array  # `[width, 4 * width]`
    bias: Array
    cell: Array  # `[batch, width]`, like the hidden state.
    hidden: Array
    is_real: Array | None  # `[steps, batch, 1]`. Elsewhere a step gives zeros and changes nothing.


class LstmOutputs(NamedTuple):
    sequence: Array  # The hidden state of each step.
    cell: Array  # After the last step, like the hidden state.
    hidden: Array


def _activated(xp: Namespace, z: XpArray) -> XpArray:
    # Not (1 + tanh(z / 2)) / 2, which would be exactly 0 for a shut gate, and never let it learn.
    gates = 3 * (z.shape[1] // 4)
    return xp.concat([xp.sigmoid(z[:, :gates]), xp.tanh(z[:, gates:])], axis=1)


def _lstm_cell(
    xp: Namespace, gates: XpArray, old_cell: XpArray
) -> tuple[XpArray, XpArray, XpArray]:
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


def _lstm_cell_rule(
    xp: Namespace, dcell: XpArray, dhidden: XpArray, *slopes: XpArray
) -> tuple[XpArray, XpArray]:
    """Return the cotangents of the gates before their activation, and of the old cell."""
    by_gate, by_cell, by_old_cell = slopes
    dcell = dcell + dhidden * by_cell
    upstream = xp.where(xp.arange(4)[:, None] == 2, dhidden[:, None], dcell[:, None])
    return xp.reshape(upstream * by_gate, (dcell.shape[0], 4 * dcell.shape[1])), dcell * by_old_cell


def _if_real(real: Array | None, new: Any, otherwise: Any) -> Any:
    return new if real is None else jax.tree.map(lambda a, b: jnp.where(real, a, b), new, otherwise)


@Kernel
def lstm_fwd(backend: Backend, inputs: LstmInputs, reverse: bool) -> tuple[LstmOutputs, Any]:
    """Run the loop. Also return whatever `lstm_bwd` of the same backend needs.

    The gates and the cell are in at least float32. A bfloat16 cell could not count past 256.
    """
    projected, weight, bias, first_cell, first_hidden, is_real = inputs

    def step(old: Any, inputs: Any) -> tuple[Any, Any]:
        z, real = inputs
        gates = run_formula(backend, _activated, upcast(z) + bias + matmul(backend, old[1], weight))
        cell, *rest = run_formula(backend, _lstm_cell, gates, old[0])
        hidden, slopes = jax.tree.map(lambda x: x.astype(z.dtype), rest)
        return _if_real(real, (cell, hidden), old), (_if_real(real, hidden, 0), old[1], slopes)

    first = upcast(first_cell), first_hidden
    (cell, hidden), (sequence, *kept) = lax.scan(step, first, (projected, is_real), reverse=reverse)
    return LstmOutputs(sequence, cell.astype(hidden.dtype), hidden), (weight, is_real, *kept)


@Kernel
def lstm_bwd(backend: Backend, saved: Any, cotangents: LstmOutputs, reverse: bool) -> LstmInputs:
    """The gradients of `lstm_fwd`. That of the weight is one product, after the loop."""
    (weight, is_real, old_hiddens, slopes), (dsequence, dcell, dhidden) = saved, cotangents
    transposed = delay(backend, weight.T, dsequence)  # It may become a copy, which reads faster.

    def step(dnew: tuple[Array, Array], inputs: Any) -> tuple[Any, Array]:
        dy, real, slopes = inputs
        wide = jax.tree.map(upcast, (dnew[1] + dy, *slopes))
        dz, dcell = run_formula(backend, _lstm_cell_rule, dnew[0], *wide)
        dz = dz.astype(dy.dtype)
        dold = dcell, matmul(backend, dz, transposed)
        return _if_real(real, dold, dnew), _if_real(real, dz, 0)

    dlast = upcast(dcell), dhidden
    (dcell, dhidden), dz = lax.scan(step, dlast, (dsequence, is_real, slopes), reverse=not reverse)
    grads = weight_and_bias_grads(backend, old_hiddens, dz)
    return LstmInputs(dz, *grads, dcell.astype(dz.dtype), dhidden, None)


def weight_and_bias_grads(backend: Backend, old_hiddens: Array, dz: Array) -> tuple[Array, Array]:
    return matmul_tn(backend, as_matrix(old_hiddens), as_matrix(dz)), channel_sum(backend, dz)


class GruInputs(NamedTuple):
    """As `LstmInputs`, with three gates. The bias is that of the hidden state's part alone."""

    projected: Array
    weight: Array
    bias: Array
    hidden: Array
    is_real: Array | None


def _gru_cell(
    xp: Namespace, projected: XpArray, product: XpArray, old: XpArray
) -> tuple[XpArray, XpArray]:
    """Return the hidden state, and all that the backward pass will multiply by."""
    width = old.shape[1]
    gates = xp.sigmoid(projected[:, : 2 * width] + product[:, : 2 * width])
    update, reset, recurrent = gates[:, :width], gates[:, width:], product[:, 2 * width :]
    new = xp.tanh(projected[:, 2 * width :] + reset * recurrent)
    by_new = (1 - update) * (1 - new * new)
    by_gate = [  # For `product`. Only the new gate has another slope for `projected`.
        (old - new) * update * (1 - update),
        by_new * recurrent * reset * (1 - reset),
        by_new * reset,
    ]
    return (1 - update) * new + update * old, (xp.stack(by_gate, axis=1), by_new, update)


def _gru_cell_rule(xp: Namespace, dhidden: XpArray, *slopes: XpArray) -> tuple[XpArray, ...]:
    """Return the cotangents of `_gru_cell`'s three arrays."""
    (by_gate, by_new, by_old), (batch, width) = slopes, dhidden.shape
    dproduct = xp.reshape(dhidden[:, None] * by_gate, (batch, 3 * width))
    dprojected = xp.concat([dproduct[:, : 2 * width], dhidden * by_new], axis=1)
    return dprojected, dproduct, dhidden * by_old


@Kernel
def gru_fwd(backend: Backend, inputs: GruInputs, reverse: bool) -> tuple[tuple[Array, Array], Any]:
    """Return each step's hidden state and the last, and what `gru_bwd` of the same backend needs.

    The reset gate acts after the weight.
    """
    projected, weight, bias, first, is_real = inputs

    def step(old: Array, inputs: Any) -> tuple[Array, Any]:
        z, real = inputs
        new, slopes = run_formula(backend, _gru_cell, z, matmul(backend, old, weight) + bias, old)
        return _if_real(real, new, old), (_if_real(real, new, 0), old, slopes)

    hidden, (sequence, *kept) = lax.scan(step, first, (projected, is_real), reverse=reverse)
    return (sequence, hidden), (weight, is_real, *kept)


@Kernel
def gru_bwd(
    backend: Backend, saved: Any, cotangents: tuple[Array, Array], reverse: bool
) -> GruInputs:
    """The gradients of `gru_fwd`."""
    (weight, is_real, old_hiddens, slopes), (dsequence, dlast) = saved, cotangents
    transposed = delay(backend, weight.T, dsequence)

    def step(dnew: Array, inputs: Any) -> tuple[Array, Any]:
        dy, real, slopes = inputs
        dprojected, dproduct, dold = run_formula(backend, _gru_cell_rule, dnew + dy, *slopes)
        dold += matmul(backend, dproduct, transposed)
        return _if_real(real, dold, dnew), _if_real(real, (dprojected, dproduct), (0, 0))

    dfirst, (dprojected, dproducts) = lax.scan(
        step, dlast, (dsequence, is_real, slopes), reverse=not reverse
    )
    grads = weight_and_bias_grads(backend, old_hiddens, dproducts)
    return GruInputs(dprojected, *grads, dfirst, None)
