"""Linear layer."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.core.layouts import Layout
from burnjax.core.param import autocast, shape_of, value_of
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer, weight_and_bias
from burnjax.nn.parametrization import WeightLayout, linear


class Linear(Module):
    """A dense, or fully connected, layer: `x @ weight + bias`.

    Maps `[..., d_input]` to `[..., d_output]`. For weight tying, give it an embedding's Param:
    `nn.Linear(embedding.weight, layout="col")`.

    Attributes:
        weight: `[d_input, d_output]`, or `[d_output, d_input]` in the `"col"` layout.
        bias: `[d_output]`, or None.
        layout: `"row"`, or `"col"`, which is PyTorch's.

    >>> layer = nn.LinearConfig(4, 3).init(key)
    >>> layer(jnp.ones((2, 4))).shape
    (2, 3)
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
        """The size of the input's last dim, whatever the layout."""
        return shape_of(self.weight)[-1 if self.layout == "col" else -2]

    @property
    def d_output(self) -> int:
        """The size of the output's last dim, whatever the layout."""
        return shape_of(self.weight)[-1 if self.layout == "row" else -2]

    @property
    def _layouts(self) -> dict[str, Layout]:
        return {"weight": Layout(2, inputs_first=self.layout == "row")}

    def forward(self, x: Array) -> Array:
        return linear(autocast(x, self.weight), self.weight, value_of(self.bias), self.layout)


class LinearConfig(Config):
    """Builds a `Linear`.

    Attributes:
        d_input: The size of the input's last dim. PyTorch's `in_features`.
        d_output: The size of the output's last dim. PyTorch's `out_features`.
        bias: Whether to add a trained bias.
        initializer: How the weight and the bias are drawn. The default is uniform within
            `±1 / sqrt(d_input)`, as in PyTorch.
        layout: `"row"` stores the weight as `[d_input, d_output]`, and `"col"` as
            `[d_output, d_input]`.
    """

    d_input: PositiveInt
    d_output: PositiveInt
    bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER
    layout: WeightLayout = "row"

    def init(self, key: Array) -> Linear:
        """Return the layer, with weights drawn from `key`."""
        fans = Fans(self.d_input, self.d_output)
        shape = fans[:] if self.layout == "row" else fans[::-1]
        bias_size = self.d_output if self.bias else None
        return Linear(*weight_and_bias(self.initializer, key, shape, bias_size, fans), self.layout)
