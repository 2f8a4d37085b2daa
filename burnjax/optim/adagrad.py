"""AdaGrad."""

from typing import Any

import jax
import optax
from jax import Array
from pydantic import NonNegativeFloat, PositiveFloat

from burnjax.optim.base import (
    OptimizerConfig,
    Steps,
    Transformation,
    WeightDecay,
    clip,
    decay,
    divide_by_sqrt,
    lr_at,
)
from burnjax.optim.clipping import Clipping


class AdaGradConfig(OptimizerConfig):
    """AdaGrad: divides each gradient by the root of the sum of its squares so far.

        s += g²
        p -= lr / (1 + step * lr_decay) * g / (sqrt(s) + epsilon)

    Attributes:
        lr_decay: How fast the learning rate falls with the step, which counts from 0.
    """

    lr_decay: NonNegativeFloat = 0.0
    epsilon: PositiveFloat = 1e-5
    weight_decay: WeightDecay | None = None
    grad_clipping: Clipping | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        def update(grads: Any, sums: Any, params: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda s, g: s + g * g, sums, grads)
            return divide_by_sqrt(grads, sums, self.epsilon), sums

        def decayed(step: Array) -> Any:
            return lr_at(lr, step) / (1 + step.astype(float) * self.lr_decay)

        return [
            *clip(self.grad_clipping),
            *decay(self.weight_decay),
            Transformation(optax.tree.zeros_like, update),
            optax.scale_by_learning_rate(decayed),
        ]
