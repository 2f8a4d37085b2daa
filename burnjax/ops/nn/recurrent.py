"""The loops of a standard LSTM and GRU, each as one op."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax.core import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.recurrent import GruInputs, LstmInputs, LstmOutputs
from burnjax.ops.base.primitive import PrunedPrimitive
from burnjax.ops.tensor.creation import cast


def lstm_steps(
    projected: Array,
    weight: Array,
    bias: ArrayLike,
    cell: Array,
    hidden: Array,
    is_real: Array | None,
    *,
    reverse: bool,
) -> LstmOutputs:
    """The arguments are those of `LstmInputs`, in any float dtypes."""
    bias = jnp.broadcast_to(jnp.asarray(bias, projected.dtype), weight.shape[1:])
    arrays = (cast(x, projected.dtype) for x in (projected, weight, bias, cell, hidden))
    return _lstm(*arrays, is_real, reverse=reverse)


def _lstm_forward(backend: Backend, *arrays: Any, reverse: bool) -> tuple[LstmOutputs, Any]:
    return kernels.lstm_fwd(backend, LstmInputs(*arrays), reverse)


def _lstm_backward(backend: Backend, saved: Any, cotangents: LstmOutputs, reverse: bool) -> Any:
    return tuple(kernels.lstm_bwd(backend, saved, cotangents, reverse))


_lstm = PrunedPrimitive("lstm", _lstm_forward, _lstm_backward)


def gru_steps(
    projected: Array,
    weight: Array,
    bias: ArrayLike,
    hidden: Array,
    is_real: Array | None,
    *,
    reverse: bool,
) -> tuple[Array, Array]:
    """The arguments are those of `GruInputs`. Return each step's hidden state, and the last."""
    bias = jnp.broadcast_to(jnp.asarray(bias, hidden.dtype), weight.shape[1:])
    arrays = (cast(x, hidden.dtype) for x in (projected, weight, bias, hidden))
    return _gru(*arrays, is_real, reverse=reverse)


def _gru_forward(backend: Backend, *arrays: Any, reverse: bool) -> tuple[tuple[Array, Array], Any]:
    return kernels.gru_fwd(backend, GruInputs(*arrays), reverse)


def _gru_backward(backend: Backend, saved: Any, cotangents: Any, reverse: bool) -> Any:
    return tuple(kernels.gru_bwd(backend, saved, cotangents, reverse))


_gru = PrunedPrimitive("gru", _gru_forward, _gru_backward)
