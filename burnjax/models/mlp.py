"""Multilayer perceptron."""

import itertools
import math

from jax import Array
from pydantic import PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.scope import split_key


class Mlp(Module):
    """A multilayer perceptron from `[batch, ...]` to `[batch, d_output]`. It flattens each row.

    Attributes:
        hidden: The hidden layers. A ReLU and the dropout follow each.
        output: The last layer, which has no activation.

    >>> model = models.MlpConfig((4,), 3, hidden=(4,)).init(key)
    >>> model.valid()(jnp.ones((2, 4))).shape
    (2, 3)
    """

    hidden: list[nn.Linear]
    dropout: nn.Dropout
    output: nn.Linear

    def forward(self, x: Array) -> Array:
        x = ops.flatten(x, 1)
        for layer in self.hidden:
            x = self.dropout(ops.relu(layer(x)))
        return self.output(x)


class MlpConfig(Config):
    """A multilayer perceptron: linear layers, with a ReLU and dropout between them.

    Attributes:
        input_shape: The shape of one row, without the batch dim.
        d_output: The number of outputs: classes, or values to predict.
        hidden: The width of each hidden layer. Leave it empty for a linear model.
        dropout: The dropout probability after each hidden layer.
    """

    input_shape: tuple[PositiveInt, ...]
    d_output: PositiveInt
    hidden: tuple[PositiveInt, ...] = (128, 128)
    dropout: FractionBelowOne = 0.1

    def init(self, key: Array) -> Mlp:
        """Return an `Mlp`, with weights drawn from `key`."""
        widths = [math.prod(self.input_shape), *self.hidden, self.d_output]
        keys = split_key(key, len(widths) - 1)
        *hidden, output = (
            nn.LinearConfig(*pair).init(key)
            for pair, key in zip(itertools.pairwise(widths), keys, strict=True)
        )
        return Mlp(hidden, nn.DropoutConfig(self.dropout).init(), output)
