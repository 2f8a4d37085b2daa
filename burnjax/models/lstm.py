"""LSTM network."""

from typing import Annotated

from jax import Array
from pydantic import Field, PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key


class LstmNet(Module):
    """A stacked LSTM from `[batch, steps, features]` to `[batch, d_output]`.

    Attributes:
        layers: The LSTMs, each of which reads the sequence that the one before gives.
        head: Reads the last layer's final hidden state, of both directions if there are two.
    """

    layers: list[nn.Lstm | nn.BiLstm]
    dropout: nn.Dropout
    head: nn.Linear

    def forward(self, x: Array, *, lengths: Array | None = None) -> Array:
        """Return one output vector for each sequence.

        Args:
            x: `[batch, steps, features]`. An input with more dims, such as an image, is read row by
                row.
            lengths: `[batch]` integers: the number of each sequence's steps, without padding.
        """
        x = ops.flatten(x, 1, -2) if x.ndim > 3 else x
        for number, layer in enumerate(self.layers):
            x, state = layer(self.dropout(x) if number else x, lengths=lengths)
        hidden = ops.cat(list(state.hidden), 1) if state.hidden.ndim == 3 else state.hidden
        return self.head(self.dropout(hidden))


class LstmNetConfig(Config):
    """A stacked LSTM, with a linear head on its final hidden state.

    Attributes:
        input_shape: `(steps, features)` of one sequence. The model takes any number of steps.
        d_output: The number of outputs: classes, or values to predict.
        d_hidden: The size of the hidden state, in each direction.
        n_layers: The number of stacked LSTMs.
        bidirectional: Whether each layer also reads the sequence backwards.
        dropout: The dropout probability between the layers, and before the head.
    """

    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2)]
    d_output: PositiveInt
    d_hidden: PositiveInt = 128
    n_layers: PositiveInt = 1
    bidirectional: bool = False
    dropout: FractionBelowOne = 0.1

    def init(self, key: Array) -> LstmNet:
        """Return an `LstmNet`, with weights drawn from `key`."""
        head_key, *keys = split_key(key, self.n_layers + 1)
        config = nn.BiLstmConfig if self.bidirectional else nn.LstmConfig
        layers, width = [], self.input_shape[-1]
        for key in keys:
            layers.append(config(width, self.d_hidden, bias=True).init(key))
            width = self.d_hidden * (2 if self.bidirectional else 1)
        head = nn.LinearConfig(width, self.d_output).init(head_key)
        return LstmNet(layers, nn.DropoutConfig(self.dropout).init(), head)
