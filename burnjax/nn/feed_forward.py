"""Feed-forward layers."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, GeluConfig, SiluConfig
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


class GatedMlp(Module):
    """A gated MLP, which keeps the shape `[..., d_model]`: SwiGLU with SiLU, GeGLU with GELU.

        y = down(dropout(activation(gate(x)) * up(x)))

    Attributes:
        gate: From `d_model` to `d_ff`, as is `up`.
        down: From `d_ff` back to `d_model`.
    """

    gate: Linear
    up: Linear
    down: Linear
    dropout: Dropout
    activation: Module

    def forward(self, x: Array) -> Array:
        return self.down(self.dropout(ops.mul(self.activation(self.gate(x)), self.up(x))))


class GatedMlpConfig(Config):
    """Builds a `GatedMlp`. Its weights have the `"col"` layout, which decodes fastest.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        d_ff: The size of the hidden layer.
        bias: Whether the three linear layers have a bias.
        dropout: The probability of dropping a hidden value in training.
        initializer: How they are drawn.
        activation: An activation's config, or its name, such as `"gelu"`.
    """

    d_model: PositiveInt
    d_ff: PositiveInt
    bias: bool = False
    dropout: Fraction = 0.0
    initializer: Initializer = DEFAULT_INITIALIZER
    activation: Activation = SiluConfig()

    def init(self, key: Array) -> GatedMlp:
        """Return the layer, with weights drawn from `key`."""
        gate_key, up_key, down_key = split_key(key, 3)
        inner = LinearConfig(
            self.d_model, self.d_ff, bias=self.bias, initializer=self.initializer, layout="col"
        )
        down = inner.replace(d_input=self.d_ff, d_output=self.d_model).init(down_key)
        parts = Dropout(self.dropout), self.activation.init()
        return GatedMlp(inner.init(gate_key), inner.init(up_key), down, *parts)
