"""Layers that disturb their input in training, and pass it on unchanged after `valid()`."""

from jax import Array
from pydantic import NonNegativeFloat

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Config, Module, next_key
from burnjax.core.config import Fraction


class Dropout(Module):
    """In training, zeroes values with probability `prob` and divides the rest by `1 - prob`."""

    prob: float

    @property
    def is_active(self) -> bool:
        return self.training and self.prob != 0

    def forward(self, x: Array) -> Array:
        return ops.dropout(next_key(), x, self.prob) if self.is_active else x


class DropoutConfig(Config):
    prob: Fraction

    def init(self) -> Dropout:
        return Dropout(self.prob)


class GaussianNoise(Module):
    """In training, adds normal noise with the standard deviation `std`."""

    std: float

    def forward(self, x: Array) -> Array:
        if not self.training or self.std == 0:
            return x
        x = operand("GaussianNoise", x, FLOATS)
        return ops.add(x, ops.random_like(next_key(), x, ("normal", 0.0, self.std)))


class GaussianNoiseConfig(Config):
    std: NonNegativeFloat

    def init(self) -> GaussianNoise:
        return GaussianNoise(self.std)
