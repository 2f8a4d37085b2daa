"""The dense layer."""

from typing import Literal

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.core.param import autocast, value_of
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias

WeightLayout = Literal["row", "col"]


class Linear(Module):
    """Maps `[..., d_input]` to `[..., d_output]`.

    The weight is `[d_input, d_output]`. With the layout `"col"` it is `[d_output, d_input]`, and
    can be tied to an embedding's.
    """

    weight: Param
    bias: Param | None = None
    layout: WeightLayout = "row"

    @property
    def matrix(self) -> Array:
        """The weight as `[d_input, d_output]`, whatever the layout."""
        return self.weight.value if self.layout == "row" else ops.transpose(self.weight.value)

    @property
    def d_input(self) -> int:
        return self.weight.value.shape[self.layout == "col"]

    def forward(self, x: Array) -> Array:
        return ops.linear(autocast(x, self.weight), self.matrix, value_of(self.bias))


class LinearConfig(Config):
    d_input: PositiveInt
    d_output: PositiveInt
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER
    layout: WeightLayout = "row"

    def init(self, key: Array) -> Linear:
        fans = Fans(self.d_input, self.d_output)
        shape = fans[:] if self.layout == "row" else fans[::-1]
        bias_size = self.d_output if self.bias else None
        return Linear(*weight_and_bias(self.initializer, key, shape, bias_size, fans), self.layout)
