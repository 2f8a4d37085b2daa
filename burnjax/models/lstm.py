"""A recurrent model that reads a sequence and gives one answer."""

from typing import Annotated

from jax import Array
from pydantic import Field, PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key


class LstmNet(Module):
    """Maps `[batch, steps, features]` to `[batch, d_output]`, from the last hidden state."""

    layers: list[nn.Lstm | nn.BiLstm]
    dropout: nn.Dropout
    head: nn.Linear

    def forward(self, x: Array, *, lengths: Array | None = None) -> Array:
        """An input with more dims, such as an image, is read row by row."""
        x = ops.flatten(x, 1, -2) if x.ndim > 3 else x
        for number, layer in enumerate(self.layers):
            x, state = layer(self.dropout(x) if number else x, lengths=lengths)
        hidden = ops.cat(list(state.hidden), 1) if state.hidden.ndim == 3 else state.hidden
        return self.head(self.dropout(hidden))


class LstmNetConfig(Config):
    """`input_shape` is `(steps, features)`. The model takes any number of steps."""

    input_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2)]
    d_output: PositiveInt
    d_hidden: PositiveInt = 128
    n_layers: PositiveInt = 1
    bidirectional: bool = False
    dropout: FractionBelowOne = 0.1

    def init(self, key: Array) -> LstmNet:
        head_key, *keys = split_key(key, self.n_layers + 1)
        config = nn.BiLstmConfig if self.bidirectional else nn.LstmConfig
        layers, width = [], self.input_shape[-1]
        for key in keys:
            layers.append(config(width, self.d_hidden, bias=True).init(key))
            width = self.d_hidden * (2 if self.bidirectional else 1)
        head = nn.LinearConfig(width, self.d_output).init(head_key)
        return LstmNet(layers, nn.DropoutConfig(self.dropout).init(), head)
