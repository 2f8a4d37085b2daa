"""Initializers. No normal draw is truncated."""

import abc
import math
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeFloat, model_validator

from burnjax.core import Config, Param
from burnjax.core.config import chosen_by_kind
from burnjax.core.scope import split_key

_Shape = tuple[int, ...]


class Fans(NamedTuple):
    """How many inputs feed one output of a layer, and how many outputs one input feeds."""

    fan_in: int
    fan_out: int


def _uniform(key: Array, shape: _Shape, std: float) -> Array:
    bound = math.sqrt(3) * std
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def _normal(key: Array, shape: _Shape, std: float) -> Array:
    return std * jax.random.normal(key, shape, jnp.float32)


class _Initializer(Config):
    """How a layer's weights start.

    Attributes:
        kind: The name that stands for this initializer in JSON.
    """

    @abc.abstractmethod
    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        """Return a float32 array of `shape`. `fans` has the layer's `fan_in` and `fan_out`."""


class Zeros(_Initializer):
    """Starts every value at 0."""

    kind: Literal["zeros"] = "zeros"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return jnp.zeros(shape, jnp.float32)


class Ones(_Initializer):
    """Starts every value at 1."""

    kind: Literal["ones"] = "ones"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return jnp.ones(shape, jnp.float32)


class Constant(_Initializer):
    """Starts every value at the same number.

    Attributes:
        value: That number.
    """

    value: float
    kind: Literal["constant"] = "constant"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return jnp.full(shape, self.value, jnp.float32)


class Uniform(_Initializer):
    """Draws from a uniform distribution.

    Attributes:
        min: The lower bound.
        max: The upper bound.
    """

    min: float
    max: float
    kind: Literal["uniform"] = "uniform"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, but should be at most max, which is {self.max}.")
        return self

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return jax.random.uniform(key, shape, jnp.float32, self.min, self.max)


class Normal(_Initializer):
    """Draws from a normal distribution, which is not truncated.

    Attributes:
        mean: Its mean.
        std: Its standard deviation.
    """

    mean: float
    std: NonNegativeFloat
    kind: Literal["normal"] = "normal"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return self.mean + _normal(key, shape, self.std)


class _Kaiming(_Initializer):
    """Scales by one of the fans.

    Attributes:
        gain: A factor on the standard deviation. `sqrt(2)` suits a ReLU.
        fan_out_only: Whether `fan` is the fan-out instead of the fan-in. PyTorch's
            `mode="fan_out"`.
    """

    gain: NonNegativeFloat
    fan_out_only: bool = False

    def _std(self, fans: Fans) -> float:
        return self.gain / math.sqrt(fans.fan_out if self.fan_out_only else fans.fan_in)


class KaimingUniform(_Kaiming):
    """Kaiming (He) initialization: uniform, with a standard deviation of `gain / sqrt(fan)`."""

    kind: Literal["kaiming_uniform"] = "kaiming_uniform"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return _uniform(key, shape, self._std(fans))


class KaimingNormal(_Kaiming):
    """Kaiming (He) initialization: normal, with a standard deviation of `gain / sqrt(fan)`.

    >>> config = nn.LinearConfig(4, 3, initializer=nn.KaimingNormal(2**0.5))
    >>> config.init(key).weight
    Param(float32[4, 3])
    """

    kind: Literal["kaiming_normal"] = "kaiming_normal"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return _normal(key, shape, self._std(fans))


class _Xavier(_Initializer):
    """Scales by both fans.

    Attributes:
        gain: A factor on the standard deviation.
    """

    gain: NonNegativeFloat

    def _std(self, fans: Fans) -> float:
        return self.gain * math.sqrt(2 / (fans.fan_in + fans.fan_out))


class XavierUniform(_Xavier):
    """Xavier (Glorot) initialization: uniform, with `std = gain * sqrt(2 / (fan_in + fan_out))`."""

    kind: Literal["xavier_uniform"] = "xavier_uniform"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return _uniform(key, shape, self._std(fans))


class XavierNormal(_Xavier):
    """Xavier (Glorot) initialization: normal, with `std = gain * sqrt(2 / (fan_in + fan_out))`."""

    kind: Literal["xavier_normal"] = "xavier_normal"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        return _normal(key, shape, self._std(fans))


class Orthogonal(_Initializer):
    """Draws a weight whose rows or columns are orthogonal, seen as `[shape[0], rest]`.

    A bias starts at zero.

    Attributes:
        gain: The length of those rows or columns.
    """

    gain: NonNegativeFloat
    kind: Literal["orthogonal"] = "orthogonal"

    def draw(self, key: Array, shape: _Shape, fans: Fans) -> Array:
        if len(shape) < 2:
            return jnp.zeros(shape, jnp.float32)
        return jax.nn.initializers.orthogonal(self.gain, column_axis=0)(key, shape, jnp.float32)


_Configs = (
    Zeros
    | Ones
    | Constant
    | Uniform
    | Normal
    | KaimingUniform
    | KaimingNormal
    | XavierUniform
    | XavierNormal
    | Orthogonal
)
Initializer = Annotated[_Configs, chosen_by_kind(_Configs)]

# U(±1 / sqrt(fan_in)), which is Burn's default and PyTorch's.
DEFAULT_INITIALIZER = KaimingUniform(1 / math.sqrt(3))


def weight_and_bias(
    initializer: Initializer, key: Array, shape: _Shape, bias_size: int | None, fans: Fans
) -> tuple[Param, Param | None]:
    """As in Burn, the bias is drawn like the weight, with the weight's fans."""
    weight_key, bias_key = split_key(key, 2)
    weight = Param(initializer.draw(weight_key, shape, fans))
    if bias_size is None:
        return weight, None
    return weight, Param(initializer.draw(bias_key, (bias_size,), fans))
