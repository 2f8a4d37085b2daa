"""Gated linear units."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.core.scope import split_key
from burnjax.nn.config import WeightlessConfig
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.parametrization import WeightLayout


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
