"""The loops of an LSTM and a GRU. They keep the same residuals as the plain definitions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.kernels.recurrent import (
    GruInputs,
    LstmInputs,
    LstmOutputs,
    weight_and_bias_grads,
)


def supports(*args: Any) -> bool:
    return can_run(*(x for x in jax.tree.leaves(args[:-1]) if x.dtype != jnp.bool_))


def _forward(
    kernel: str, inputs: LstmInputs | GruInputs, states: int, reverse: bool, used: Any
) -> tuple[list[Array], Any]:
    steps, (batch, width) = len(inputs.projected), inputs.hidden.shape
    by_gate = steps, batch, inputs.projected.shape[2] // width, width
    sequence = steps, batch, width
    keeps = not used or any(jax.tree.leaves(used[1][2:]))
    kept = [sequence, by_gate, sequence, sequence] if keeps else [None] * 4
    *outputs, old_hiddens, first, second, third = call(
        kernel,
        inputs,
        [sequence, *[(batch, width)] * states, *kept],
        [reverse],
    )
    return outputs, (inputs.weight, inputs.is_real, old_hiddens, (first, second, third))


def lstm_fwd(
    backend: Backend, inputs: LstmInputs, reverse: bool, used: Any = None
) -> tuple[LstmOutputs, Any]:
    outputs, saved = _forward("lstm_fwd", inputs, 2, reverse, used)
    return LstmOutputs(*outputs), saved


def lstm_bwd(backend: Backend, saved: Any, cotangents: LstmOutputs, reverse: bool) -> LstmInputs:
    weight, is_real, old_hiddens, slopes = saved
    inputs, shapes = [weight, is_real, *slopes, *cotangents], [cotangents.hidden.shape] * 2
    dz, dcell, dhidden = call("lstm_bwd", inputs, [slopes[0].shape, *shapes], [reverse], {2: 0})
    dz = jax.lax.collapse(dz, 2)
    return LstmInputs(dz, *weight_and_bias_grads(backend, old_hiddens, dz), dcell, dhidden, None)


def gru_fwd(
    backend: Backend, inputs: GruInputs, reverse: bool, used: Any = None
) -> tuple[tuple[Array, Array], Any]:
    (sequence, hidden), saved = _forward("gru_fwd", inputs, 1, reverse, used)
    return (sequence, hidden), saved


def gru_bwd(
    backend: Backend, saved: Any, cotangents: tuple[Array, Array], reverse: bool
) -> GruInputs:
    weight, is_real, old_hiddens, slopes = saved
    shapes = [slopes[0].shape, slopes[0].shape, cotangents[1].shape]
    *dz, dhidden = call(
        "gru_bwd", [weight, is_real, *slopes, *cotangents], shapes, [reverse], {2: 0}
    )
    dproducts, dprojected = (jax.lax.collapse(x, 2) for x in dz)
    grads = weight_and_bias_grads(backend, old_hiddens, dproducts)
    return GruInputs(dprojected, *grads, dhidden, None)
