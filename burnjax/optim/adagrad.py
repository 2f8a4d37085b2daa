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
    over_root,
    rate_at,
)
from burnjax.optim.clipping import Clipping


class AdaGradConfig(OptimizerConfig):
    """`s += g²`, and then `p -= lr / (1 + step * lr_decay) * g / (sqrt(s) + epsilon)`."""

    lr_decay: NonNegativeFloat = 0.0
    epsilon: PositiveFloat = 1e-5
    weight_decay: WeightDecay | None = None
    grad_clipping: Clipping | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        def update(grads: Any, sums: Any, params: Any = None) -> tuple[Any, Any]:
            sums = jax.tree.map(lambda s, g: s + g * g, sums, grads)
            return over_root(grads, sums, self.epsilon), sums

        def decayed(step: Array) -> Any:
            return rate_at(lr, step) / (1 + step.astype(float) * self.lr_decay)

        return [
            *clip(self.grad_clipping),
            *decay(self.weight_decay),
            Transformation(optax.tree.zeros_like, update),
            optax.scale_by_learning_rate(decayed),
        ]
