"""Recurrent layers that read a sequence in both directions."""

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
        """Map `[batch, steps, d_input]` to `[batch, steps, 2 * d_hidden]` and the last state.

        Both halves are in the input's order, and the forward one is first. A state is
        `[2, batch, d_hidden]`. With `lengths`, the reverse pass starts at each row's own end.
        """
        starts: list[Any] = [None, None]
        if state is not None:
            state = self.forward_._checked_state(type(self).__name__, x, state, leading=(2,))
            starts = [jax.tree.map(lambda part, at=at: part[at], state) for at in (0, 1)]
        ahead, last_ahead = self.forward_(x, starts[0], lengths=lengths)
        back, last_back = self.reverse(x, starts[1], lengths=lengths)
        last = jax.tree.map(lambda *parts: ops.stack(parts, 0), last_ahead, last_back)
        return ops.cat([ahead, back], 2), last


class BiRnn(_Bidirectional[Array]):
    """Two `Rnn`s, whose ids start with `forward` and `reverse`."""


class BiLstm(_Bidirectional[LstmState]):
    """Two `Lstm`s, whose ids start with `forward` and `reverse`."""


class BiGru(_Bidirectional[Array]):
    """Two `Gru`s, whose ids start with `forward` and `reverse`."""


def _both_ways(config: Any, options: RecurrentOptions, key: Array) -> list[Any]:
    keys = zip((False, True), split_key(key, 2), strict=True)
    return [config(**dict(options), reverse=reverse).init(key) for reverse, key in keys]


class BiRnnConfig(RecurrentOptions):
    """As `RnnConfig`, without `reverse`."""

    def init(self, key: Array) -> BiRnn:
        return BiRnn(*_both_ways(RnnConfig, self, key))


class BiLstmConfig(LstmOptions):
    """As `LstmConfig`, without `reverse`."""

    def init(self, key: Array) -> BiLstm:
        return BiLstm(*_both_ways(LstmConfig, self, key))


class BiGruConfig(GruOptions):
    """As `GruConfig`, without `reverse`."""

    def init(self, key: Array) -> BiGru:
        return BiGru(*_both_ways(GruConfig, self, key))
