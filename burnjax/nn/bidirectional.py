"""Bidirectional recurrent layers."""

from typing import Any, Generic

import jax
from jax import Array

from burnjax import ops
from burnjax.core import Module, field
from burnjax.core.scope import split_key
from burnjax.nn.rnn import (
    GruConfig,
    GruOptions,
    LstmConfig,
    LstmOptions,
    LstmState,
    Recurrent,
    RecurrentOptions,
    RnnConfig,
    S,
)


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


def _both_directions(config: Any, options: RecurrentOptions[Any], key: Array) -> list[Any]:
    keys = zip((False, True), split_key(key, 2), strict=True)
    return [config(**dict(options), reverse=reverse).init(key) for reverse, key in keys]


class BiRnnConfig(RecurrentOptions[BiRnn]):
    """Builds a `BiRnn`. The options hold for each direction."""

    def init(self, key: Array) -> BiRnn:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiRnn(*_both_directions(RnnConfig, self, key))


class BiLstmConfig(LstmOptions[BiLstm]):
    """Builds a `BiLstm`. The options hold for each direction."""

    def init(self, key: Array) -> BiLstm:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiLstm(*_both_directions(LstmConfig, self, key))


class BiGruConfig(GruOptions[BiGru]):
    """Builds a `BiGru`. The options hold for each direction."""

    def init(self, key: Array) -> BiGru:
        """Return the layer, in which each direction has its own weights, drawn from `key`."""
        return BiGru(*_both_directions(GruConfig, self, key))
