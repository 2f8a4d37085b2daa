"""Activations that have weights, or that gate one half of their input by the other."""

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.core.scope import split_key
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.linear import Layout, Linear, LinearConfig


class PRelu(Module):
    """Scales negative values by a trained slope: one in all, or one for each channel of dim 1."""

    alpha: Param

    def forward(self, x: Array) -> Array:
        return ops.prelu(x, self.alpha.value)


class PReluConfig(Config):
    num_parameters: PositiveInt = 1
    alpha: float = 0.25

    def init(self) -> PRelu:
        return PRelu(Param(jnp.full(self.num_parameters, self.alpha, jnp.float32)))


class Glu(Module):
    """Returns the first half of `dim` times the sigmoid of its second half."""

    dim: int

    def forward(self, x: Array) -> Array:
        return ops.glu(x, self.dim)


class GluConfig(Config):
    dim: int

    def init(self) -> Glu:
        return Glu(self.dim)


class SwiGlu(Module):
    """Maps `[..., d_input]` to `[..., d_output]`, as `silu(linear_inner(x)) * linear_outer(x)`."""

    linear_inner: Linear
    linear_outer: Linear

    def forward(self, x: Array) -> Array:
        return ops.mul(ops.silu(self.linear_inner(x)), self.linear_outer(x))


class SwiGluConfig(Config):
    d_input: PositiveInt
    d_output: PositiveInt
    bias: bool = False
    initializer: Initializer = DEFAULT_INITIALIZER
    layout: Layout = "row"

    def init(self, key: Array) -> SwiGlu:
        return SwiGlu(*map(LinearConfig(**dict(self)).init, split_key(key, 2)))
