"""Scaling the loss, so that small gradients do not round to zero in float16."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

_FIRST_FACTOR, _LARGEST_FACTOR = 2.0**15, 2.0**24
_STEPS_BEFORE_GROWING = 2000


class LossScale(struct.PyTreeNode):
    factor: Array
    calm_steps: Array  # Since the factor last changed.
    skipped_steps: Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.float32(_FIRST_FACTOR), jnp.int32(0), jnp.int32(0))

    def excuses(self, is_finite: Array) -> Array:
        """Whether the factor may be to blame for the gradient, so that its step is just skipped."""
        return ~is_finite & (self.factor > 1)

    def after(self, skips: Array) -> Self:
        grows = self.calm_steps + 1 >= _STEPS_BEFORE_GROWING
        factor = self.factor * jnp.where(skips, 0.5, jnp.where(grows, 2, 1))
        return self.replace(
            factor=jnp.minimum(factor, _LARGEST_FACTOR).astype(jnp.float32),
            calm_steps=jnp.where(skips | grows, 0, self.calm_steps + 1),
            skipped_steps=self.skipped_steps + skips,
        )
