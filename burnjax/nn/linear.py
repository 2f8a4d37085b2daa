"""The dense layer."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias


class Linear(Module):
    """Maps `[..., d_input]` to `[..., d_output]`. The weight is `[d_input, d_output]`."""

    weight: Param
    bias: Param | None = None

    def forward(self, x: Array) -> Array:
        return ops.linear(x, self.weight.value, None if self.bias is None else self.bias.value)


class LinearConfig(Config):
    d_input: PositiveInt
    d_output: PositiveInt
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    def init(self, key: Array) -> Linear:
        shape = (self.d_input, self.d_output)
        bias_size = self.d_output if self.bias else None
        return Linear(*weight_and_bias(self.initializer, key, shape, bias_size, Fans(*shape)))
