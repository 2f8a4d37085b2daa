"""RMSProp."""

from typing import Any

import jax
import optax
from jax import Array
from pydantic import PositiveFloat

from burnjax.core.config import FractionBelowOne
from burnjax.optim.base import (
    OptimizerConfig,
    Steps,
    Transformation,
    WeightDecay,
    clip,
    decay,
    divide_by_sqrt,
)
from burnjax.optim.clipping import Clipping


class RmsPropConfig(OptimizerConfig):
    """RMSProp: divides each gradient by the root of `s`, the moving average of its square.

        b = momentum * b + g / (sqrt(s) + epsilon)
        p -= lr * b

    Attributes:
        alpha: The decay of `s`.
        momentum: The decay of `b`. PyTorch's default is 0.
        centered: Make `s` the moving variance of the gradient instead.
    """

    alpha: FractionBelowOne = 0.99
    momentum: FractionBelowOne = 0.9
    epsilon: PositiveFloat = 1e-5
    centered: bool = False
    weight_decay: WeightDecay | None = None
    grad_clipping: Clipping | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        return [
            *clip(self.grad_clipping),
            *decay(self.weight_decay),
            self._centered()
            if self.centered
            else optax.scale_by_rms(self.alpha, self.epsilon, eps_in_sqrt=False),
            *([optax.trace(self.momentum)] if self.momentum else []),
            optax.scale_by_learning_rate(lr),
        ]

    def _centered(self) -> Transformation:
        # The variance is averaged directly: under a steady gradient, rounding makes
        # mean(g²) - mean(g)² negative, and its root NaN.
        def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            def new_variance(g: Array, mean: Array, variance: Array) -> Array:
                return self.alpha * (variance + (1 - self.alpha) * (g - mean) ** 2)

            variances = jax.tree.map(new_variance, grads, *state)
            scaled = divide_by_sqrt(grads, variances, self.epsilon)
            return scaled, (optax.tree.update_moment(grads, state[0], self.alpha, 1), variances)

        return Transformation(
            lambda params: (optax.tree.zeros_like(params), optax.tree.zeros_like(params)), update
        )
