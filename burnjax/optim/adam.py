"""The Adam family."""

import math

import optax
from pydantic import NonNegativeFloat, PositiveFloat

from burnjax.core import Config
from burnjax.core.config import FractionBelowOne


class AdamWConfig(Config):
    """Adam with decoupled decay: `p = p * (1 - lr * weight_decay) - lr * m / (sqrt(v) + epsilon)`.

    `m` and `v` are the bias-corrected averages of the gradient and of its square.
    """

    beta_1: FractionBelowOne = 0.9
    beta_2: FractionBelowOne = 0.999
    epsilon: PositiveFloat = 1e-5
    weight_decay: NonNegativeFloat = 1e-4

    def init(self, lr: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        """`lr` is a number, or a function of the step."""
        if isinstance(lr, str | Config) or (isinstance(lr, int | float) and not 0 <= lr < math.inf):
            raise ValueError(
                f"AdamWConfig.init got lr={lr!r}, but expected a number of at least 0, or the "
                "schedule that a schedule config's init() returns."
            )
        return optax.adamw(
            lr, self.beta_1, self.beta_2, self.epsilon, weight_decay=self.weight_decay
        )
