"""The loops of an LSTM and a GRU, which take in the product that projects their input."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.onnx.exporter.builder import Value
from burnjax.onnx.exporter.converter import OP_RULES, Converter, rule


@rule(OP_RULES, "lstm")
def lstm(g: Converter, *arrays: Any, reverse: bool) -> list[Value] | None:
    *operands, cell, hidden, is_real = arrays
    outputs = _layer(g, "LSTM", (0, 2, 1, 3), operands, [hidden, cell], is_real, reverse)
    return outputs and [outputs[0], outputs[2], outputs[1]]


@rule(OP_RULES, "gru")
def gru(g: Converter, *arrays: Any, reverse: bool) -> list[Value] | None:
    *operands, hidden, is_real = arrays
    return _layer(g, "GRU", (0, 1, 2), operands, [hidden], is_real, reverse, linear_before_reset=1)


def _layer(
    g: Converter,
    op: str,
    gate_order: tuple[int, ...],
    operands: list[Value],
    first: list[Value],
    is_real: Value | None,
    reverse: bool,
    **attributes: Any,
) -> list[Value] | None:
    projected, weight, bias = operands
    if projected.linear is None:
        return None
    x, input_weight, input_bias = projected.linear

    def in_onnx_layout(w: Array, r: Array, w_bias: Array | None, r_bias: Array) -> list[Array]:
        def reordered(gates: Array) -> Array:
            parts = jnp.split(gates.T, len(gate_order))
            return jnp.concatenate([parts[at] for at in gate_order])[None]

        biases = jnp.zeros_like(r_bias) if w_bias is None else w_bias, r_bias
        return [reordered(w), reordered(r), jnp.concatenate(list(map(reordered, biases)), 1)]

    weights = g.inline(in_onnx_layout, input_weight, weight, input_bias, bias)
    lengths = is_real and g.cast(g.inline(lambda real: real.sum((0, 2)), is_real)[0], np.int32)
    sequence, *lasts = g.nodes(
        op,
        1 + len(first),
        x,
        *weights,
        lengths,
        *(g("Unsqueeze", state, g.ints([0])) for state in first),
        hidden_size=weight.shape[0],
        direction="reverse" if reverse else "forward",
        **attributes,
    )
    lasts = [g("Squeeze", state, g.ints([0])) for state in lasts]
    if is_real is not None:  # ONNX Runtime gives zeros for a row without steps.
        (has_steps,) = g.inline(lambda real: real.any(0), is_real)
        lasts = [g("Where", has_steps, *pair) for pair in zip(lasts, first, strict=True)]
    return [g("Squeeze", sequence, g.ints([1])), *lasts]
