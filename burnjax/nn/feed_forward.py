"""Feed-forward layer."""

from jax import Array
from pydantic import PositiveInt

from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, GeluConfig
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.linear import Linear, LinearConfig


class PositionWiseFeedForward(Module):
    """A Transformer's MLP, or FFN, which keeps the shape `[..., d_model]`.

        y = linear_outer(dropout(activation(linear_inner(x))))

    Attributes:
        linear_inner: From `d_model` to `d_ff`.
        linear_outer: From `d_ff` back to `d_model`.
    """

    linear_inner: Linear
    linear_outer: Linear
    dropout: Dropout
    activation: Module

    def forward(self, x: Array) -> Array:
        return self.linear_outer(self.dropout(self.activation(self.linear_inner(x))))


class PositionWiseFeedForwardConfig(Config):
    """Builds a `PositionWiseFeedForward`.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        d_ff: The size of the hidden layer.
        dropout: The probability of dropping a hidden value in training.
        initializer: How both linear layers are drawn.
        activation: An activation's config, or its name, such as `"relu"`.
    """

    d_model: PositiveInt
    d_ff: PositiveInt
    dropout: Fraction = 0.1
    initializer: Initializer = DEFAULT_INITIALIZER
    activation: Activation = GeluConfig()

    def init(self, key: Array) -> PositionWiseFeedForward:
        """Return the layer, with weights drawn from `key`."""
        inner_key, outer_key = split_key(key, 2)
        return PositionWiseFeedForward(
            LinearConfig(self.d_model, self.d_ff, initializer=self.initializer).init(inner_key),
            LinearConfig(self.d_ff, self.d_model, initializer=self.initializer).init(outer_key),
            Dropout(self.dropout),
            self.activation.init(),
        )
