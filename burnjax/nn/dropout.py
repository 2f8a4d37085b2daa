"""Dropout and noise. Both act in training only, and pass their input on after `valid()`."""

from jax import Array
from pydantic import NonNegativeFloat

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Module, next_key
from burnjax.core.config import Fraction
from burnjax.nn.config import WeightlessConfig


class Dropout(Module):
    """Zeroes each value with probability `prob`, and divides the others by `1 - prob`.

    In training it needs random numbers, so call the model through `apply` with a `key`. After
    `valid()` it returns its input.

    >>> layer, x = nn.Dropout(0.5), jnp.ones(100)
    >>> y, _ = layer.apply(x, key=key)
    >>> sorted(set(y.tolist())), set(layer.valid()(x).tolist())
    ([0.0, 2.0], {1.0})
    """

    prob: float

    @property
    def is_active(self) -> bool:
        """Whether a call drops anything: in training, and with a `prob` above 0."""
        return self.training and self.prob != 0

    def forward(self, x: Array) -> Array:
        return ops.dropout(next_key(), x, self.prob) if self.is_active else x


class DropoutConfig(WeightlessConfig[Dropout]):
    """Builds a `Dropout`.

    Attributes:
        prob: The probability that a value is zeroed. PyTorch's `p`.
    """

    prob: Fraction


class GaussianNoise(Module):
    """Adds normal noise with a mean of 0 and the standard deviation `std` to each value.

    Like `Dropout`, it needs the `key` of `apply` in training, and returns its input after
    `valid()`.
    """

    std: float

    def forward(self, x: Array) -> Array:
        if not self.training or self.std == 0:
            return x
        x = operand("GaussianNoise", x, FLOATS)
        return ops.add(x, ops.random_like(next_key(), x, ("normal", 0.0, self.std)))


class GaussianNoiseConfig(WeightlessConfig[GaussianNoise]):
    """Builds a `GaussianNoise`.

    Attributes:
        std: The standard deviation of the noise.
    """

    std: NonNegativeFloat
