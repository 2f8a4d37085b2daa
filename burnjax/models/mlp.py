"""A multilayer perceptron."""

import itertools
import math

from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key


class Mlp(Module):
    """Maps `[batch, ...]` to `[batch, d_output]`, with ReLU and dropout between dense layers."""

    hidden: list[nn.Linear]
    dropout: nn.Dropout
    output: nn.Linear

    def forward(self, x: Array) -> Array:
        x = ops.flatten(x, 1)
        for layer in self.hidden:
            x = self.dropout(ops.relu(layer(x)))
        return self.output(x)


class MlpConfig(Config):
    """`input_shape` is that of one row, and `hidden` has the width of each hidden layer."""

    input_shape: tuple[PositiveInt, ...]
    d_output: PositiveInt
    hidden: tuple[PositiveInt, ...] = (128, 128)
    dropout: FractionBelowOne = 0.1

    def init(self, key: Array) -> Mlp:
        widths = [math.prod(self.input_shape), *self.hidden, self.d_output]
        keys = split_key(key, len(widths) - 1)
        *hidden, output = (
            nn.LinearConfig(*pair).init(key)
            for pair, key in zip(itertools.pairwise(widths), keys, strict=True)
        )
        return Mlp(hidden, nn.DropoutConfig(self.dropout).init(), output)
