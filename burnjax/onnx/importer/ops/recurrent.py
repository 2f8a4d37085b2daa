"""RNN, GRU and LSTM. The usual GRU and LSTM run on burnjax's own loops."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from burnjax import ops
from burnjax.onnx.importer.registry import Flag, op
from burnjax.ops._internal import gru_steps, lstm_steps

_Direction = Literal["forward", "reverse", "bidirectional"]
_States = tuple[Array, ...]  # The hidden state, and an LSTM's cell.

_ACTIVATIONS = {"Sigmoid": ops.sigmoid, "Tanh": ops.tanh, "Relu": ops.relu}


class _Pass(NamedTuple):
    """One direction of a layer."""

    number: int
    projected: Array  # `[steps, batch, gates * width]`
    weight: Array  # `[width, gates * width]`
    bias: Array
    first: _States
    is_real: Array | None  # `[steps, batch, 1]`
    reverse: bool

    def scan(self, cell: Callable[..., _States]) -> tuple[Array, _States]:
        def step(old: _States, inputs: Any) -> tuple[_States, Array]:
            z, real = inputs[0], True if inputs[1] is None else inputs[1]
            new = cell(z, *old)
            kept = tuple(jnp.where(real, a, b) for a, b in zip(new, old, strict=True))
            return kept, jnp.where(real, new[0], 0)

        last, sequence = lax.scan(
            step, self.first, (self.projected, self.is_real), reverse=self.reverse
        )
        return sequence, last

    def activations(self, names: tuple[str, ...], count: int) -> list[Any]:
        if unknown := set(names) - _ACTIVATIONS.keys():
            raise ValueError(f"the activations {unknown} are not supported, but {[*_ACTIVATIONS]}.")
        return [_ACTIVATIONS[name] for name in (names * 2)[self.number * count :][:count]]


def _layer(
    run: Callable[[_Pass], tuple[Array, _States]],
    operands: tuple[Array, Array, Array, Array | None, Array | None],
    first: tuple[Array | None, ...],
    direction: _Direction,
    layout: int,
) -> tuple[Array, ...]:
    x, w, r, biases, lengths = operands
    x, zeros = x.swapaxes(0, layout), jnp.zeros((len(w), x.shape[1 - layout], r.shape[2]), x.dtype)
    states = [zeros if state is None else state.swapaxes(0, layout) for state in first]
    biases = jnp.zeros((len(w), 2 * w.shape[1]), x.dtype) if biases is None else biases
    is_real = None if lengths is None else (jnp.arange(len(x))[:, None] < lengths)[..., None]
    results = []
    for at in range(2 if direction == "bidirectional" else 1):
        input_bias, bias = jnp.split(biases[at], 2)
        projected, own = ops.linear(x, w[at].T, input_bias), tuple(x[at] for x in states)
        reverse = at == 1 or direction == "reverse"
        sequence, last = run(_Pass(at, projected, r[at].T, bias, own, is_real, reverse))
        results.append((sequence, *last))
    sequences, *lasts = map(jnp.stack, zip(*results, strict=True))
    order = (2, 1, 0, 3) if layout else (1, 0, 2, 3)
    return sequences.transpose(order), *(state.swapaxes(0, layout) for state in lasts)


@op("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: tuple[str, ...] = ("Tanh",),
    direction: _Direction = "forward",
    hidden_size: int = 0,  # That of the weights.
    layout: Flag = 0,
) -> tuple[Array, ...]:
    def run(p: _Pass) -> tuple[Array, _States]:
        (f,) = p.activations(activations, 1)
        return p.scan(lambda z, h: (f(z + h @ p.weight + p.bias),))

    return _layer(run, (x, w, r, biases, lengths), (hidden,), direction, layout)


@op("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: tuple[str, ...] = ("Sigmoid", "Tanh"),
    direction: _Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> tuple[Array, ...]:
    def run(p: _Pass) -> tuple[Array, _States]:
        (f, g), n = p.activations(activations, 2), 2 * len(p.weight)
        if linear_before_reset and (f, g) == (ops.sigmoid, ops.tanh):
            sequence, last = gru_steps(
                p.projected, p.weight, p.bias, p.first[0], p.is_real, reverse=p.reverse
            )
            return sequence, (last,)

        def cell(z: Array, h: Array) -> _States:
            update, reset = jnp.split(f(z[:, :n] + h @ p.weight[:, :n] + p.bias[:n]), 2, 1)
            if linear_before_reset:
                recurrent = reset * (h @ p.weight[:, n:] + p.bias[n:])
            else:
                recurrent = (reset * h) @ p.weight[:, n:] + p.bias[n:]
            return ((1 - update) * g(z[:, n:] + recurrent) + update * h,)

        return p.scan(cell)

    return _layer(run, (x, w, r, biases, lengths), (hidden,), direction, layout)


@op("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    biases: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    cell: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: tuple[str, ...] = ("Sigmoid", "Tanh", "Tanh"),
    direction: _Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> tuple[Array, ...]:
    def run(p: _Pass) -> tuple[Array, _States]:
        gate, candidate, squash = p.activations(activations, 3)
        if peepholes is None and (gate, candidate, squash) == (ops.sigmoid, ops.tanh, ops.tanh):
            z, weight, bias = map(_forget_before_output, (p.projected, p.weight, p.bias))
            out = lstm_steps(z, weight, bias, p.first[1], p.first[0], p.is_real, reverse=p.reverse)
            return out.sequence, (out.hidden, out.cell)
        peep_i, peep_o, peep_f = (
            (0, 0, 0) if peepholes is None else peepholes[p.number].reshape(3, -1)
        )

        def step(z: Array, h: Array, c: Array) -> _States:
            i, o, f, g = jnp.split(z + h @ p.weight + p.bias, 4, 1)
            c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * candidate(g)
            return gate(o + peep_o * c) * squash(c), c

        return p.scan(step)

    return _layer(run, (x, w, r, biases, lengths), (hidden, cell), direction, layout)


def _forget_before_output(gates: Array) -> Array:
    i, o, f, g = jnp.split(gates, 4, -1)
    return jnp.concatenate([i, f, o, g], -1)
