"""Activations. Each acts on every value alone, and keeps its input's shape."""

from typing import Annotated, Literal, Self

import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Config, Module, Param, next_key
from burnjax.core.config import chosen_by_kind
from burnjax.core.param import autocast
from burnjax.nn.config import M, WeightlessConfig
from burnjax.ops._internal import elementwise_op


class _ActivationConfig(WeightlessConfig[M]):
    """An activation without weights, which can be the `activation` of another config.

    Attributes:
        kind: The name that stands for this config, as in `activation="relu"`.
    """


class Gelu(Module):
    """GELU: `x * Φ(x)`, where `Φ` is the standard normal distribution function.

    With `approximate`, `Φ` has the tanh form that GPT-2 uses: PyTorch's `GELU(approximate="tanh")`.
    """

    approximate: bool = False

    def forward(self, x: Array) -> Array:
        return ops.gelu_approximate(x) if self.approximate else ops.gelu(x)


class GeluConfig(_ActivationConfig[Gelu]):
    """Builds the exact `Gelu`, with erf."""

    kind: Literal["gelu"] = "gelu"


class GeluApproximateConfig(_ActivationConfig[Gelu]):
    """Builds the `Gelu` with the tanh approximation."""

    kind: Literal["gelu_approximate"] = "gelu_approximate"

    def init(self) -> Gelu:
        return Gelu(approximate=True)


class Relu(Module):
    """ReLU: `max(x, 0)`.

    >>> nn.Relu()(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def forward(self, x: Array) -> Array:
        return ops.relu(x)


class ReluConfig(_ActivationConfig[Relu]):
    """Builds a `Relu`."""

    kind: Literal["relu"] = "relu"


class Selu(Module):
    """SELU: `1.0507 * elu(x, alpha=1.6733)`, the activation of self-normalizing networks."""

    def forward(self, x: Array) -> Array:
        return ops.selu(x)


class SeluConfig(_ActivationConfig[Selu]):
    """Builds a `Selu`."""

    kind: Literal["selu"] = "selu"


class Silu(Module):
    """SiLU, also called swish: `x * sigmoid(x)`."""

    def forward(self, x: Array) -> Array:
        return ops.silu(x)


class SiluConfig(_ActivationConfig[Silu]):
    """Builds a `Silu`."""

    kind: Literal["silu"] = "silu"


class Mish(Module):
    """Mish: `x * tanh(softplus(x))`."""

    def forward(self, x: Array) -> Array:
        return ops.mish(x)


class MishConfig(_ActivationConfig[Mish]):
    """Builds a `Mish`."""

    kind: Literal["mish"] = "mish"


class Sigmoid(Module):
    """The logistic function: `1 / (1 + exp(-x))`."""

    def forward(self, x: Array) -> Array:
        return ops.sigmoid(x)


class SigmoidConfig(_ActivationConfig[Sigmoid]):
    """Builds a `Sigmoid`."""

    kind: Literal["sigmoid"] = "sigmoid"


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Array) -> Array:
        return ops.tanh(x)


class TanhConfig(_ActivationConfig[Tanh]):
    """Builds a `Tanh`."""

    kind: Literal["tanh"] = "tanh"


class HardSwish(Module):
    """`x * clamp(x / 6 + 1 / 2, 0, 1)`. PyTorch's `Hardswish`."""

    def forward(self, x: Array) -> Array:
        return ops.hard_swish(x)


class HardSwishConfig(_ActivationConfig[HardSwish]):
    """Builds a `HardSwish`."""

    kind: Literal["hard_swish"] = "hard_swish"


class Softsign(Module):
    """`x / (1 + |x|)`."""

    def forward(self, x: Array) -> Array:
        return _softsign(operand("Softsign", x, FLOATS))


# The quotient rule would subtract two terms that agree in all their digits for a large x.
_softsign = elementwise_op(
    "softsign", lambda xp, x: x / (1 + xp.abs(x)), lambda xp, dy, x: dy / (1 + xp.abs(x)) ** 2
)


class SoftsignConfig(_ActivationConfig[Softsign]):
    """Builds a `Softsign`."""

    kind: Literal["softsign"] = "softsign"


class LeakyRelu(Module):
    """Leaky ReLU: `negative_slope * x` where `x` is negative, and `x` elsewhere."""

    negative_slope: float = 0.01

    def forward(self, x: Array) -> Array:
        return ops.leaky_relu(x, self.negative_slope)


class LeakyReluConfig(_ActivationConfig[LeakyRelu]):
    """Builds a `LeakyRelu`.

    Attributes:
        negative_slope: The factor for negative values.
    """

    negative_slope: float = 0.01
    kind: Literal["leaky_relu"] = "leaky_relu"


class Elu(Module):
    """ELU: `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.elu(x, self.alpha)


class EluConfig(_ActivationConfig[Elu]):
    """Builds an `Elu`.

    Attributes:
        alpha: The output tends to `-alpha` as the input falls.
    """

    alpha: float = 1.0
    kind: Literal["elu"] = "elu"


class Celu(Module):
    """CELU: `x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.celu(x, self.alpha)


class CeluConfig(_ActivationConfig[Celu]):
    """Builds a `Celu`.

    Attributes:
        alpha: The output tends to `-alpha` as the input falls.
    """

    alpha: PositiveFloat = 1.0
    kind: Literal["celu"] = "celu"


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU."""

    beta: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.softplus(x, self.beta)


class SoftplusConfig(_ActivationConfig[Softplus]):
    """Builds a `Softplus`.

    Attributes:
        beta: The larger it is, the closer the curve is to a ReLU.
    """

    beta: PositiveFloat = 1.0
    kind: Literal["softplus"] = "softplus"


class HardSigmoid(Module):
    """`clamp(alpha * x + beta, 0, 1)`. PyTorch's `Hardsigmoid` has an `alpha` of 1 / 6."""

    alpha: float = 0.2
    beta: float = 0.5

    def forward(self, x: Array) -> Array:
        return ops.hard_sigmoid(x, self.alpha, self.beta)


class HardSigmoidConfig(_ActivationConfig[HardSigmoid]):
    """Builds a `HardSigmoid`.

    Attributes:
        alpha: The slope. PyTorch's is 1 / 6.
        beta: The output at 0.
    """

    alpha: float = 0.2
    beta: float = 0.5
    kind: Literal["hard_sigmoid"] = "hard_sigmoid"


class ThresholdedRelu(Module):
    """`x` where it is above `alpha`, and 0 elsewhere. PyTorch's `Threshold(alpha, 0)`."""

    alpha: float = 1.0

    def forward(self, x: Array) -> Array:
        return ops.mask_fill(x, ops.lower_equal_elem(x, self.alpha), 0)


class ThresholdedReluConfig(_ActivationConfig[ThresholdedRelu]):
    """Builds a `ThresholdedRelu`.

    Attributes:
        alpha: Values up to this become 0.
    """

    alpha: float = 1.0
    kind: Literal["thresholded_relu"] = "thresholded_relu"


class Threshold(Module):
    """`x` where it is above `threshold`, and `value` elsewhere."""

    threshold: float
    value: float

    def forward(self, x: Array) -> Array:
        return ops.threshold(x, self.threshold, self.value)


class ThresholdConfig(_ActivationConfig[Threshold]):
    """Builds a `Threshold`.

    Attributes:
        threshold: Values up to this are replaced.
        value: What they become.
    """

    threshold: float
    value: float
    kind: Literal["threshold"] = "threshold"


class Tanhshrink(Module):
    """`x - tanh(x)`."""

    def forward(self, x: Array) -> Array:
        return ops.tanhshrink(x)


class TanhshrinkConfig(_ActivationConfig[Tanhshrink]):
    """Builds a `Tanhshrink`."""

    kind: Literal["tanhshrink"] = "tanhshrink"


class HardShrink(Module):
    """`x` where `|x| > lambda_`, and 0 elsewhere. PyTorch's `Hardshrink`."""

    lambda_: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, 0)


class HardShrinkConfig(_ActivationConfig[HardShrink]):
    """Builds a `HardShrink`.

    Attributes:
        lambda_: Values within this distance of 0 become 0.
    """

    lambda_: NonNegativeFloat = 0.5
    kind: Literal["hard_shrink"] = "hard_shrink"


class SoftShrink(Module):
    """Soft thresholding: `sign(x) * max(|x| - lambda_, 0)`. PyTorch's `Softshrink`."""

    lambda_: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, self.lambda_)


class SoftShrinkConfig(_ActivationConfig[SoftShrink]):
    """Builds a `SoftShrink`.

    Attributes:
        lambda_: How far each value moves towards 0, where it stops.
    """

    lambda_: NonNegativeFloat = 0.5
    kind: Literal["soft_shrink"] = "soft_shrink"


class Shrink(Module):
    """`x - sign(x) * bias` where `|x| > lambda_`, and 0 elsewhere."""

    lambda_: float = 0.5
    bias: float = 0.5

    def forward(self, x: Array) -> Array:
        return _shrink(x, self.lambda_, self.bias)


class ShrinkConfig(_ActivationConfig[Shrink]):
    """Builds a `Shrink`.

    Attributes:
        lambda_: Values within this distance of 0 become 0.
        bias: How far the other values move towards 0.
    """

    lambda_: NonNegativeFloat = 0.5
    bias: float = 0.5
    kind: Literal["shrink"] = "shrink"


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
    | ThresholdConfig
    | TanhshrinkConfig
)
Activation = Annotated[_Configs, chosen_by_kind(_Configs)]


class PRelu(Module):
    """PReLU: a leaky ReLU whose slope for negative values is trained.

    Attributes:
        alpha: `[1]` for one slope, or `[channels]` for one a channel of `[batch, channels, ...]`.
    """

    alpha: Param

    def forward(self, x: Array) -> Array:
        return ops.prelu(autocast(x, self.alpha), self.alpha.value)


class PReluConfig(Config):
    """Builds a `PRelu`.

    Attributes:
        num_parameters: The number of slopes: 1, or the number of channels on dim 1.
        alpha: The slopes' initial value.
    """

    num_parameters: PositiveInt = 1
    alpha: float = 0.25

    def init(self) -> PRelu:
        """Return the layer, with every slope at `alpha`."""
        return PRelu(Param(jnp.full(self.num_parameters, self.alpha, jnp.float32)))


class RRelu(Module):
    """Randomized leaky ReLU: each negative value has its own slope, from `lower` to `upper`.

    Like `Dropout`, it needs the `key` of `apply` in training. After `valid()` every slope is the
    mean of the two.
    """

    lower: float = 1 / 8
    upper: float = 1 / 3

    def forward(self, x: Array) -> Array:
        x = operand("RRelu", x, FLOATS)
        if not self.training or self.lower == self.upper:
            return ops.leaky_relu(x, (self.lower + self.upper) / 2)
        slopes = ops.random_like(next_key(), x, ("uniform", self.lower, self.upper))
        return ops.mask_where(x, x < 0, ops.mul(x, slopes))


class RReluConfig(WeightlessConfig[RRelu]):
    """Builds an `RRelu`.

    Attributes:
        lower: The least slope.
        upper: The greatest slope.
    """

    lower: float = 1 / 8
    upper: float = 1 / 3

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.lower > self.upper:
            raise ValueError(f"lower is {self.lower}, but should be at most upper, {self.upper}.")
        return self
