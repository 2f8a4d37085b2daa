"""SGD and momentum."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from burnjax.core import Config
from burnjax.core.config import Fraction, FractionBelowOne
from burnjax.optim.base import (
    OptimizerConfig,
    Steps,
    Transformation,
    WeightDecay,
    clip,
    decay,
    or_a_number_for,
)
from burnjax.optim.clipping import Clipping


class _Velocity(NamedTuple):
    velocity: optax.Updates
    has_started: Array


class MomentumConfig(Config):
    """Momentum: `v = momentum * v + (1 - dampening) * g`, where `v` starts as the first gradient.

    In an optimizer, a bare number stands for that momentum without dampening, as in PyTorch.

    Attributes:
        momentum: The decay of the velocity `v`.
        dampening: The fraction of each later gradient that is left out. PyTorch's default is 0.
        nesterov: Nesterov momentum: step along `g + momentum * v` instead of `v`.
    """

    momentum: FractionBelowOne = 0.9
    dampening: Fraction = 0.1
    nesterov: bool = False

    def init(self) -> Transformation:
        """Return an optax transformation from gradients to directions, with no learning rate."""
        if self.dampening == 0:
            return optax.trace(self.momentum, self.nesterov)

        def update(grads: Any, state: _Velocity, params: Any = None) -> tuple[Any, _Velocity]:
            share = jnp.where(state.has_started, 1 - self.dampening, 1)
            new = jax.tree.map(lambda v, g: self.momentum * v + share * g, state.velocity, grads)
            ahead = optax.tree.add_scale(grads, self.momentum, new) if self.nesterov else new
            return ahead, _Velocity(new, jnp.array(True))

        return Transformation(
            lambda params: _Velocity(optax.tree.zeros_like(params), jnp.array(False)), update
        )


Momentum = Annotated[MomentumConfig, or_a_number_for("momentum", dampening=0.0)]


class SgdConfig(OptimizerConfig):
    """Stochastic gradient descent: `p -= lr * g`. With `momentum`, its direction replaces `g`.

    Attributes:
        momentum: A number, as in PyTorch, or the options for dampening and Nesterov momentum too.
        gradient_clipping: Gradient clipping, which acts before all else.

    >>> optimizer, params = optim.SgdConfig(momentum=0.9).init(0.5), {"w": jnp.ones(2)}
    >>> updates, state = optimizer.update({"w": jnp.ones(2)}, optimizer.init(params), params)
    >>> optax.apply_updates(params, updates)["w"].tolist()
    [0.5, 0.5]
    """

    weight_decay: WeightDecay | None = None
    momentum: Momentum | None = None
    gradient_clipping: Clipping | None = None

    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps:
        return [
            *clip(self.gradient_clipping),
            *decay(self.weight_decay),
            *([] if self.momentum is None else [self.momentum.init()]),
            optax.scale_by_learning_rate(lr),
        ]
