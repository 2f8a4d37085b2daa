"""Recurrent layers."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from pydantic import PositiveFloat, PositiveInt

from burnjax import ops
from burnjax._utils.checks import lengths_of
from burnjax.core import Module, Param, field
from burnjax.core.dtypes import describe
from burnjax.core.param import autocast, uncast
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, Sigmoid, SigmoidConfig, Tanh, TanhConfig
from burnjax.nn.checks import nan_unless, sequences
from burnjax.nn.config import LayerConfig, M
from burnjax.nn.initializers import Initializer, XavierNormal
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.ops._internal import autocasting, gru_steps, lstm_steps, on_auto_axes

S = TypeVar("S")
Cell = Callable[[S, Array], tuple[S, Array]]

_ACTIVATIONS = ("hidden_activation", "gate_activation", "cell_activation")


class LstmState(NamedTuple):
    """The state of an `Lstm`. PyTorch's is `(h, c)`, in the other order.

    Attributes:
        cell: The cell state `c`: `[batch, d_hidden]`, or `[2, batch, d_hidden]` for a `BiLstm`.
        hidden: The hidden state `h`, of the same shape.
    """

    cell: Array
    hidden: Array


class GateController(Module):
    """The weights of one gate of a recurrent layer. It only holds them, and cannot be called.

    The layers' formulas write `gate(x, h)` for `input_transform(x) + hidden_transform(h)`.

    Attributes:
        input_transform: From `d_input` to `d_hidden`.
        hidden_transform: From `d_hidden` to `d_hidden`.
    """

    input_transform: Linear
    hidden_transform: Linear


def _fuse(layers: Sequence[Linear]) -> Linear:
    """Join layers that read the same input, so that one product serves them all."""
    matrices = [uncast(x.weight) if x.layout == "row" else uncast(x.weight).T for x in layers]
    biases = [
        jnp.zeros_like(matrix[0]) if layer.bias is None else uncast(layer.bias)
        for layer, matrix in zip(layers, matrices, strict=True)
    ]
    has_bias = any(layer.bias is not None for layer in layers)
    # Cast by each step and not before the loop, so that the steps' gradients add up in float32.
    param = functools.partial(Param, compute_dtype=layers[0].weight.compute_dtype)
    return Linear(param(ops.cat(matrices, 1)), param(ops.cat(biases, 0)) if has_bias else None)


class Recurrent(Module, Generic[S]):
    """The loop that the three layers share."""

    batch_first: bool = field(kw_only=True)
    reverse: bool = field(kw_only=True)
    clip: float | None = field(kw_only=True)
    hidden_activation: Module = field(kw_only=True)

    @abc.abstractmethod
    def _gates(self) -> list[GateController]: ...

    @abc.abstractmethod
    def _make_cell(self) -> Cell[S]:
        """Return the function from the state and the gates' input parts to `(state, hidden)`."""

    def _state_like(self, hidden: Any) -> Any:
        return hidden

    def _state_dtype(self, x: Array, weight: Param) -> DTypeLike:
        return jnp.result_type(x, weight.value)

    def _clipped(self, x: Array) -> Array:
        return x if self.clip is None else ops.clamp(x, -self.clip, self.clip)

    def forward(
        self, x: Array, state: S | None = None, *, lengths: Array | None = None
    ) -> tuple[Array, S]:
        """Run over a sequence.

        Args:
            x: `[batch, steps, d_input]`, or `[steps, batch, d_input]` without `batch_first`.
            state: The initial state: `[batch, d_hidden]`, or an `LstmState` of two such. By
                default, zeros.
            lengths: `[batch]` integers, in place of PyTorch's packed sequences. The steps past a
                row's length give zeros, and leave its state alone.

        Returns:
            Every step's hidden state, laid out like `x` with `d_hidden` features, and the last
            state.
        """
        name = type(self).__name__
        if state is not None:
            state = self._checked_state(name, x, state)
        x = autocast(self._steps_first(name, x), self._gates()[0].input_transform.weight)
        if lengths is not None:
            lengths = lengths_of(name, "lengths", lengths, batch=x.shape[1], maximum=x.shape[0])
        with autocasting(False):  # Or a Softplus would change the state's dtype within the loop.
            sequence, last = _unroll(self, x, state, lengths)
        return ops.swap_dims(sequence, 0, 1) if self.batch_first else sequence, last

    def _loop(self, x: Array, state: S, is_real: Array | None) -> tuple[Array, S]:
        step = self._make_cell()

        def masked_step(old: S, inputs: tuple[Array, Array | None]) -> tuple[S, Array]:
            (new, hidden), real = step(old, inputs[0]), inputs[1]
            if real is None:
                return new, hidden
            new = jax.tree.map(lambda old, new: ops.mask_where(old, real, new), old, new)
            return new, ops.mask_fill(hidden, ~real, 0)

        projected = _fuse([gate.input_transform for gate in self._gates()])(x)
        return lax.scan(masked_step, state, (projected, is_real), reverse=self.reverse)[::-1]

    def _steps_first(self, name: str, x: Array) -> Array:
        d_input = self._gates()[0].input_transform.d_input
        x = sequences(name, "input", x, d_input, self.batch_first)
        return ops.swap_dims(x, 0, 1) if self.batch_first else x

    def _checked_state(self, name: str, x: Array, state: Any, leading: Sequence[int] = ()) -> Any:
        """Return a user's state for the input `x`, in the layer's own structure."""
        d_hidden = self._gates()[0].hidden_transform.d_input
        shape = (*leading, self._steps_first(name, x).shape[1], d_hidden)
        expected: Any = jax.tree.structure(self._state_like(0))
        parts = list(state) if isinstance(state, tuple | list) else [state]
        if [getattr(part, "shape", None) for part in parts] != [shape] * expected.num_leaves:
            raise ValueError(
                f"{name} got a state of {', '.join(map(describe, parts)):.80}, but expected "
                f"{self._state_like(shape)}: the shapes of the state that it returns."
            )
        return jax.tree.unflatten(expected, parts)


@jax.jit  # Or each eager call would compile its loop again.
@on_auto_axes
def _unroll(layer: Recurrent[Any], x: Array, state: Any, lengths: Array | None) -> Any:
    """Run over `[steps, batch, d_input]`. The input is projected once, before the loop."""
    is_real = None
    if lengths is not None:
        is_real = (jnp.arange(x.shape[0])[:, None] < lengths[None])[..., None]
        x = ops.mask_fill(x, ~is_real, 0)  # A NaN in the padding would reach the gradients.
    first = layer._gates()[0].hidden_transform
    if state is None:
        state = layer._state_like(jnp.zeros_like(x, shape=(x.shape[1], first.d_input)))
    dtype = layer._state_dtype(x, first.weight)
    result = layer._loop(x, jax.tree.map(lambda part: ops.cast(part, dtype), state), is_real)
    if lengths is None:
        return result
    fits = (lengths >= 0) & (lengths <= x.shape[0])
    return jax.tree.map(
        lambda part: nan_unless(fits.reshape(*[1] * (part.ndim - 2), -1, 1), part), result
    )


class Rnn(Recurrent[Array]):
    """An Elman RNN, one layer deep: `h = tanh(gate(x, h))` at each step. Its state is `h`.

    `gate` is a `GateController`. `RnnConfig` describes the options, which can replace the tanh.
    """

    gate: GateController

    def _gates(self) -> list[GateController]:
        return [self.gate]

    def _make_cell(self) -> Cell[Array]:
        def step(hidden: Array, projected: Array) -> tuple[Array, Array]:
            hidden = self.hidden_activation(projected + self.gate.hidden_transform(hidden))
            hidden = self._clipped(hidden)
            return hidden, hidden

        return step


class Lstm(Recurrent[LstmState]):
    """Long short-term memory (LSTM), one layer deep. Its state is an `LstmState`.

    Each gate is a `GateController`. `LstmConfig` describes the options, which can replace the
    activations. At each step:

        i = sigmoid(input_gate(x, h))
        f = sigmoid(forget_gate(x, h))
        o = sigmoid(output_gate(x, h))
        c = f * c + i * tanh(cell_gate(x, h))
        h = o * tanh(c)

    >>> layer = nn.LstmConfig(4, 4, bias=False).init(key)
    >>> sequence, state = layer(jnp.ones((1, 3, 4)))
    >>> sequence.shape, state.hidden.shape
    ((1, 3, 4), (1, 4))
    """

    input_gate: GateController
    forget_gate: GateController
    output_gate: GateController
    cell_gate: GateController
    input_forget: bool
    gate_activation: Module
    cell_activation: Module

    def _gates(self) -> list[GateController]:
        return [self.input_gate, self.forget_gate, self.output_gate, self.cell_gate]

    def _state_like(self, hidden: Any) -> LstmState:
        return LstmState(hidden, hidden)

    def _loop(self, x: Array, state: LstmState, is_real: Array | None) -> tuple[Array, LstmState]:
        activations = self.gate_activation, self.cell_activation, self.hidden_activation
        is_standard = list(map(type, activations)) == [Sigmoid, Tanh, Tanh]
        if not is_standard or self.input_forget or self.clip is not None:
            return super()._loop(x, state, is_real)
        inputs = _fuse([gate.input_transform for gate in self._gates()])
        recur = _fuse([gate.hidden_transform for gate in self._gates()])
        bias = sum(layer.bias.value for layer in (inputs, recur) if layer.bias is not None)
        sequence, cell, hidden = lstm_steps(
            ops.linear(x, inputs.matrix), recur.matrix, bias, *state, is_real, reverse=self.reverse
        )
        return sequence, LstmState(cell, hidden)

    def _make_cell(self) -> Cell[LstmState]:
        recur = _fuse([gate.hidden_transform for gate in self._gates()])

        def step(state: LstmState, projected: Array) -> tuple[LstmState, Array]:
            *gates, candidate = ops.chunk(projected + recur(state.hidden), 4, 1)
            i, f, o = map(self.gate_activation, gates)
            f = 1 - i if self.input_forget else f
            cell = self._clipped(f * state.cell + i * self.cell_activation(candidate))
            hidden = o * self.hidden_activation(cell)
            return LstmState(cell, hidden), hidden

        return step


class Gru(Recurrent[Array]):
    """A gated recurrent unit (GRU), one layer deep. Its state is `h`.

    Each gate is a `GateController`. `GruConfig` describes the options, which can replace the
    activations. At each step:

        z = sigmoid(update_gate(x, h))
        r = sigmoid(reset_gate(x, h))
        n = tanh(new_gate.input_transform(x) + r * new_gate.hidden_transform(h))
        h = (1 - z) * n + z * h

    Without `reset_after`, `n` is `tanh(new_gate(x, r * h))`.
    """

    update_gate: GateController
    reset_gate: GateController
    new_gate: GateController
    reset_after: bool
    gate_activation: Module

    def _gates(self) -> list[GateController]:
        return [self.update_gate, self.reset_gate, self.new_gate]

    def _state_dtype(self, x: Array, weight: Param) -> DTypeLike:
        # The state is a running average, whose small changes 16 bits would lose.
        return jnp.result_type(x, uncast(weight))

    def _loop(self, x: Array, state: Array, is_real: Array | None) -> tuple[Array, Array]:
        activations = type(self.gate_activation), type(self.hidden_activation)
        is_standard = activations == (Sigmoid, Tanh) and self.reset_after and self.clip is None
        recur = _fuse([gate.hidden_transform for gate in self._gates()])
        if not is_standard or recur.matrix.dtype.itemsize < 4:
            return super()._loop(x, state, is_real)
        projected = _fuse([gate.input_transform for gate in self._gates()])(x)
        bias = 0 if recur.bias is None else recur.bias.value
        return gru_steps(projected, recur.matrix, bias, state, is_real, reverse=self.reverse)

    def _make_cell(self) -> Cell[Array]:
        joined = self._gates() if self.reset_after else self._gates()[:2]
        recur = _fuse([gate.hidden_transform for gate in joined])

        def step(hidden: Array, projected: Array) -> tuple[Array, Array]:
            inputs = ops.chunk(ops.cast(projected, hidden.dtype), 3, 1)
            hiddens = ops.chunk(recur(hidden), len(joined), 1)
            update, reset = (self.gate_activation(inputs[at] + hiddens[at]) for at in (0, 1))
            if self.reset_after:
                from_hidden = reset * hiddens[2]
            else:
                from_hidden = self.new_gate.hidden_transform(reset * hidden)
            new = self.hidden_activation(inputs[2] + from_hidden)
            hidden = self._clipped((1 - update) * new + update * hidden)
            return hidden, hidden

        return step


class _RecurrentOptions(LayerConfig[M]):
    """What the recurrent layers' configs share. Only those of one direction have `reverse`.

    Attributes:
        d_input: The number of features in each step. PyTorch's `input_size`.
        d_hidden: The size of the hidden state. PyTorch's `hidden_size`.
        bias: Whether each gate's two linear layers have a bias.
        initializer: How the gates' weights and biases are drawn.
        batch_first: Whether sequences are `[batch, steps, features]`, and not
            `[steps, batch, features]`.
        clip: Clamps the hidden state to `±clip` after each step.
        hidden_activation: Makes the new hidden state: an activation's config, or its name.
        reverse: Whether to read the last step first. The output keeps the input's order.
    """

    d_input: PositiveInt
    d_hidden: PositiveInt
    bias: bool
    initializer: Initializer = XavierNormal(1.0)
    batch_first: bool = True
    clip: PositiveFloat | None = None
    hidden_activation: Activation = TanhConfig()

    def _with_gates(self, key: Array, *gate_names: str) -> M:
        keys = iter(split_key(key, 2 * len(gate_names)))

        def draw(width: int) -> Linear:
            config = LinearConfig(
                width, self.d_hidden, bias=self.bias, initializer=self.initializer
            )
            return config.init(next(keys))

        gates = {x: GateController(draw(self.d_input), draw(self.d_hidden)) for x in gate_names}
        activations = {name: x.init() for name, x in self if name in _ACTIVATIONS}
        return self._build(**gates, **activations)


class _LstmOptions(_RecurrentOptions[M]):
    """What an LSTM has in one direction and in both.

    Attributes:
        clip: Clamps the cell state to `±clip` at each step.
        hidden_activation: Acts on the cell state before the output gate: an activation's config, or
            its name.
        input_forget: Whether to couple the gates, so that the forget gate is 1 minus the input
            gate.
        gate_activation: The activation of the input, forget and output gates.
        cell_activation: The activation of the candidate for the cell state.
    """

    input_forget: bool = False
    gate_activation: Activation = SigmoidConfig()
    cell_activation: Activation = TanhConfig()


class _GruOptions(_RecurrentOptions[M]):
    """What a GRU has in one direction and in both.

    Attributes:
        hidden_activation: Makes the candidate for the hidden state: an activation's config, or its
            name.
        reset_after: Whether the reset gate acts after the hidden state's linear layer, as in
            PyTorch, and not before it.
        gate_activation: The activation of the update and reset gates.
    """

    reset_after: bool = True
    gate_activation: Activation = SigmoidConfig()


class RnnConfig(_RecurrentOptions[Rnn]):
    """Builds an `Rnn`."""

    reverse: bool = False

    def init(self, key: Array) -> Rnn:
        """Return the layer, with weights drawn from `key`."""
        return self._with_gates(key, "gate")


class LstmConfig(_LstmOptions[Lstm]):
    """Builds an `Lstm`."""

    reverse: bool = False

    def init(self, key: Array) -> Lstm:
        """Return the layer, with weights drawn from `key`."""
        return self._with_gates(key, "input_gate", "forget_gate", "output_gate", "cell_gate")


class GruConfig(_GruOptions[Gru]):
    """Builds a `Gru`."""

    reverse: bool = False

    def init(self, key: Array) -> Gru:
        """Return the layer, with weights drawn from `key`."""
        return self._with_gates(key, "update_gate", "reset_gate", "new_gate")


class _Bidirectional(Module, Generic[S]):
    forward_: Recurrent[S] = field(name="forward")
    reverse: Recurrent[S] = field()

    def forward(
        self, x: Array, state: S | None = None, *, lengths: Array | None = None
    ) -> tuple[Array, S]:
        """Run over a sequence in both directions.

        Args:
            x: `[batch, steps, d_input]`, or `[steps, batch, d_input]` without `batch_first`.
            state: The initial state: `[2, batch, d_hidden]`, or an `LstmState` of two such. By
                default, zeros.
            lengths: `[batch]` integers. The reverse direction then starts at each row's own end.

        Returns:
            Every step's hidden states, laid out like `x` with `2 * d_hidden` features, and the last
            state. In both, the forward direction comes first.
        """
        starts: list[Any] = [None, None]
        if state is not None:
            state = self.forward_._checked_state(type(self).__name__, x, state, leading=(2,))
            starts = [jax.tree.map(lambda part, at=at: part[at], state) for at in (0, 1)]
        forward, last_forward = self.forward_(x, starts[0], lengths=lengths)
        reverse, last_reverse = self.reverse(x, starts[1], lengths=lengths)
        last = jax.tree.map(lambda *parts: ops.stack(parts, 0), last_forward, last_reverse)
        return ops.cat([forward, reverse], 2), last


class BiRnn(_Bidirectional[Array]):
    """A bidirectional RNN: two `Rnn`s, whose ids start with `forward` and `reverse`."""


class BiLstm(_Bidirectional[LstmState]):
    """A bidirectional LSTM: two `Lstm`s, whose ids start with `forward` and `reverse`."""


class BiGru(_Bidirectional[Array]):
    """A bidirectional GRU: two `Gru`s, whose ids start with `forward` and `reverse`."""


def _both_directions(config: Any, options: _RecurrentOptions[Any], key: Array) -> list[Any]:
    keys = zip((False, True), split_key(key, 2), strict=True)
    return [config(**dict(options), reverse=reverse).init(key) for reverse, key in keys]


class BiRnnConfig(_RecurrentOptions[BiRnn]):
    """Builds a `BiRnn`. The options hold for each direction."""

    def init(self, key: Array) -> BiRnn:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiRnn(*_both_directions(RnnConfig, self, key))


class BiLstmConfig(_LstmOptions[BiLstm]):
    """Builds a `BiLstm`. The options hold for each direction."""

    def init(self, key: Array) -> BiLstm:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiLstm(*_both_directions(LstmConfig, self, key))


class BiGruConfig(_GruOptions[BiGru]):
    """Builds a `BiGru`. The options hold for each direction."""

    def init(self, key: Array) -> BiGru:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiGru(*_both_directions(GruConfig, self, key))
