"""Feed-forward layers and gated linear units."""

from collections.abc import Mapping
from typing import ClassVar

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, GeluConfig, SiluConfig
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.parametrization import WeightLayout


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

    tp_plan: ClassVar[Mapping[str, str]] = {"linear_inner": "colwise", "linear_outer": "rowwise"}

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

    tp_plan: ClassVar[Mapping[str, str]] = {"gate": "colwise", "up": "colwise", "down": "rowwise"}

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


class Glu(Module):
    """GLU: `a * sigmoid(b)`, where `a` and `b` are the two halves of `x` along `dim`."""

    dim: int

    def forward(self, x: Array) -> Array:
        return ops.glu(x, self.dim)


class GluConfig(WeightlessConfig[Glu]):
    """Builds a `Glu`.

    Attributes:
        dim: The dim to halve. Its size must be even.
    """

    dim: int


class SwiGlu(Module):
    """SwiGLU: `silu(linear_inner(x)) * linear_outer(x)`.

    Maps `[..., d_input]` to `[..., d_output]`. A Llama feed-forward layer is this and a `Linear`
    back to `d_input`.

    Attributes:
        linear_inner: The gate projection.
        linear_outer: The up projection.
    """

    linear_inner: Linear
    linear_outer: Linear

    def forward(self, x: Array) -> Array:
        return ops.mul(ops.silu(self.linear_inner(x)), self.linear_outer(x))


class SwiGluConfig(Config):
    """Builds a `SwiGlu`.

    Attributes:
        d_input: The size of the input's last dim.
        d_output: The size of the output's last dim.
        bias: Whether both projections add a bias.
        initializer: How their weights and biases are drawn.
        layout: The layout of both weights, as in `LinearConfig`.
    """

    d_input: PositiveInt
    d_output: PositiveInt
    bias: bool = False
    initializer: Initializer = DEFAULT_INITIALIZER
    layout: WeightLayout = "row"

    def init(self, key: Array) -> SwiGlu:
        """Return the layer, with weights drawn from `key`."""
        return SwiGlu(*map(LinearConfig(**dict(self)).init, split_key(key, 2)))
