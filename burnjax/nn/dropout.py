"""Dropout."""

from jax import Array

from burnjax import ops
from burnjax.core import Config, Module, next_key
from burnjax.core.config import Fraction


class Dropout(Module):
    """In training, zeroes values with probability `prob` and divides the rest by `1 - prob`."""

    prob: float

    def forward(self, x: Array) -> Array:
        if not self.training or self.prob == 0:
            return x
        return ops.dropout(next_key(), x, self.prob)


class DropoutConfig(Config):
    prob: Fraction

    def init(self) -> Dropout:
        return Dropout(self.prob)
