"""Activations as layers. Those without weights can also be the `activation` of another config."""

from typing import Annotated, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Config, Module, Param
from burnjax.core.config import chosen_by_kind
from burnjax.core.param import autocast
from burnjax.core.scope import split_key
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.linear import Linear, LinearConfig, WeightLayout


class Gelu(Module):
    """The exact form with erf, or the one with tanh if `approximate`."""

    approximate: bool = False

    def forward(self, x: Array) -> Array:
        return ops.gelu_approximate(x) if self.approximate else ops.gelu(x)


class GeluConfig(Config):
    kind: Literal["gelu"] = "gelu"

    def init(self) -> Gelu:
        return Gelu()


class GeluApproximateConfig(Config):
    kind: Literal["gelu_approximate"] = "gelu_approximate"

    def init(self) -> Gelu:
        return Gelu(approximate=True)


class Relu(Module):
    """`ops.relu` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.relu(x)


class ReluConfig(Config):
    kind: Literal["relu"] = "relu"

    def init(self) -> Relu:
        return Relu()


class Selu(Module):
    """`ops.selu` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.selu(x)


class SeluConfig(Config):
    kind: Literal["selu"] = "selu"

    def init(self) -> Selu:
        return Selu()


class Silu(Module):
    """`ops.silu` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.silu(x)


class SiluConfig(Config):
    kind: Literal["silu"] = "silu"

    def init(self) -> Silu:
        return Silu()


class Mish(Module):
    """`ops.mish` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.mish(x)


class MishConfig(Config):
    kind: Literal["mish"] = "mish"

    def init(self) -> Mish:
        return Mish()


class Sigmoid(Module):
    """`ops.sigmoid` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.sigmoid(x)


class SigmoidConfig(Config):
    kind: Literal["sigmoid"] = "sigmoid"

    def init(self) -> Sigmoid:
        return Sigmoid()


class Tanh(Module):
    """`ops.tanh` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.tanh(x)


class TanhConfig(Config):
    kind: Literal["tanh"] = "tanh"

    def init(self) -> Tanh:
        return Tanh()


class HardSwish(Module):
    """`ops.hard_swish` as a layer."""

    def forward(self, x: Array) -> Array:
        return ops.hard_swish(x)


class HardSwishConfig(Config):
    kind: Literal["hard_swish"] = "hard_swish"

    def init(self) -> HardSwish:
        return HardSwish()


class Softsign(Module):
    """Returns `x / (1 + |x|)`."""

    def forward(self, x: Array) -> Array:
        x = operand("Softsign", x, FLOATS)
        return ops.div(x, ops.add_scalar(ops.abs(x), 1))


class SoftsignConfig(Config):
    kind: Literal["softsign"] = "softsign"

    def init(self) -> Softsign:
        return Softsign()


class LeakyRelu(Module):
    """`ops.leaky_relu` as a layer."""

    negative_slope: float = 0.01

    def forward(self, x: Array) -> Array:
        return ops.leaky_relu(x, self.negative_slope)


class LeakyReluConfig(Config):
    negative_slope: float = 0.01
    kind: Literal["leaky_relu"] = "leaky_relu"

    def init(self) -> LeakyRelu:
        return LeakyRelu(self.negative_slope)


class Elu(Module):
    """`ops.elu` as a layer."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.elu(x, self.alpha)


class EluConfig(Config):
    alpha: float = 1.0
    kind: Literal["elu"] = "elu"

    def init(self) -> Elu:
        return Elu(self.alpha)


class Celu(Module):
    """`ops.celu` as a layer."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.celu(x, self.alpha)


class CeluConfig(Config):
    alpha: PositiveFloat = 1.0
    kind: Literal["celu"] = "celu"

    def init(self) -> Celu:
        return Celu(self.alpha)


class Softplus(Module):
    """`ops.softplus` as a layer."""

    beta: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.softplus(x, self.beta)


class SoftplusConfig(Config):
    beta: PositiveFloat = 1.0
    kind: Literal["softplus"] = "softplus"

    def init(self) -> Softplus:
        return Softplus(self.beta)


class HardSigmoid(Module):
    """Clamps `alpha * x + beta` to `[0, 1]`. PyTorch's `alpha` is 1 / 6."""

    alpha: float = 0.2
    beta: float = 0.5

    def forward(self, x: Array) -> Array:
        return ops.hard_sigmoid(x, self.alpha, self.beta)


class HardSigmoidConfig(Config):
    alpha: float = 0.2
    beta: float = 0.5
    kind: Literal["hard_sigmoid"] = "hard_sigmoid"

    def init(self) -> HardSigmoid:
        return HardSigmoid(self.alpha, self.beta)


class ThresholdedRelu(Module):
    """Zeroes the values that are at most `alpha`."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.mask_fill(x, ops.lower_equal_elem(x, self.alpha), 0)


class ThresholdedReluConfig(Config):
    alpha: float = 1.0
    kind: Literal["thresholded_relu"] = "thresholded_relu"

    def init(self) -> ThresholdedRelu:
        return ThresholdedRelu(self.alpha)


class HardShrink(Module):
    """Zeroes the values within `lambda_` of 0."""

    lambda_: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, 0)


class HardShrinkConfig(Config):
    lambda_: NonNegativeFloat = 0.5
    kind: Literal["hard_shrink"] = "hard_shrink"

    def init(self) -> HardShrink:
        return HardShrink(self.lambda_)


class SoftShrink(Module):
    """Moves each value `lambda_` closer to 0, and no further."""

    lambda_: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, self.lambda_)


class SoftShrinkConfig(Config):
    lambda_: NonNegativeFloat = 0.5
    kind: Literal["soft_shrink"] = "soft_shrink"

    def init(self) -> SoftShrink:
        return SoftShrink(self.lambda_)


class Shrink(Module):
    """Zeroes the values within `lambda_` of 0, and moves the others `bias` towards it."""

    lambda_: float = 0.5
    bias: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, self.bias)


class ShrinkConfig(Config):
    lambda_: NonNegativeFloat = 0.5
    bias: float = 0.5
    kind: Literal["shrink"] = "shrink"

    def init(self) -> Shrink:
        return Shrink(self.lambda_, self.bias)


def _shrink(x: Array, threshold: float, bias: float) -> Array:
    x = operand("Shrink", x, FLOATS)
    moved = ops.sub(x, ops.mul_scalar(ops.sign(x), bias))
    return ops.mask_fill(moved, ops.lower_equal_elem(ops.abs(x), threshold), 0)


_Configs = (
    GeluConfig
    | GeluApproximateConfig
    | ReluConfig
    | SeluConfig
    | SiluConfig
    | MishConfig
    | SigmoidConfig
    | TanhConfig
    | HardSwishConfig
    | SoftsignConfig
    | LeakyReluConfig
    | EluConfig
    | CeluConfig
    | SoftplusConfig
    | HardSigmoidConfig
    | ThresholdedReluConfig
    | HardShrinkConfig
    | SoftShrinkConfig
    | ShrinkConfig
)
Activation = Annotated[_Configs, chosen_by_kind(_Configs)]


class PRelu(Module):
    """Scales negative values by a trained slope: one in all, or one for each channel of dim 1."""

    alpha: Param

    def forward(self, x: Array) -> Array:
        return ops.prelu(autocast(x, self.alpha), self.alpha.value)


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
    layout: WeightLayout = "row"

    def init(self, key: Array) -> SwiGlu:
        return SwiGlu(*map(LinearConfig(**dict(self)).init, split_key(key, 2)))
