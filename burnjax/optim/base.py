"""Weight decay. Also the base class of the optimizers, and the steps that they share."""

import abc
import math
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.core import Tracer
from pydantic import BeforeValidator, NonNegativeFloat

from burnjax.core import Config
from burnjax.core.dtypes import upcast
from burnjax.optim.clipping import Clipping

Transformation: TypeAlias = optax.GradientTransformation
Steps = list[Transformation]


def or_a_number_for(field: str, **others: Any) -> BeforeValidator:
    """Let a bare number stand for a config."""
    return BeforeValidator(
        lambda value: {field: value, **others} if type(value) in (int, float) else value
    )


class WeightDecayConfig(Config):
    """Weight decay as an L2 penalty: adds `penalty * weight` to the gradient.

    An optimizer's `weight_decay` also takes the bare number. Muon adds the term to its update
    instead, which decouples it.

    Attributes:
        penalty: The factor on the weight.
    """

    penalty: NonNegativeFloat


WeightDecay = Annotated[WeightDecayConfig, or_a_number_for("penalty")]


class OptimizerConfig(Config):
    """The base of the optimizers. Each declares the fields that it has.

    Attributes:
        epsilon: Added to the denominator, so that it is never 0.
        weight_decay: An L2 penalty: adds this times the weight to the gradient.
        grad_clipping: Gradient clipping, which acts before all else.
    """

    @abc.abstractmethod
    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps: ...

    def init(self, lr: optax.ScalarOrSchedule) -> Transformation:
        """Return the optimizer, as an optax transformation.

        Its state and its updates are in at least float32, whatever the weights' dtype.

        Args:
            lr: The learning rate: a number, or a schedule, which is a function of the step.
        """
        is_number = isinstance(lr, int | float) or getattr(lr, "shape", None) == ()
        if not (callable(lr) or isinstance(lr, Tracer) or (is_number and 0 <= lr < math.inf)):
            raise ValueError(
                f"{type(self).__name__}.init got lr={lr!r}, but expected a number of at least 0, "
                "or the schedule that a schedule config's init() returns."
            )
        chain = optax.chain(*self._steps(lr))

        def update(grads: Any, state: Any, params: Any = None) -> Any:
            return chain.update(jax.tree.map(upcast, grads), state, jax.tree.map(upcast, params))

        return Transformation(lambda params: chain.init(jax.tree.map(upcast, params)), update)


def clip(clipping: Clipping | None) -> Steps:
    return [] if clipping is None else [clipping.init()]


def decay(config: WeightDecayConfig | None) -> Steps:
    return [] if config is None else [optax.add_decayed_weights(config.penalty)]


def divide_by_sqrt(values: Any, squares: Any, epsilon: float) -> Any:
    return jax.tree.map(lambda x, square: x / (jnp.sqrt(square) + epsilon), values, squares)


def lr_at(lr: optax.ScalarOrSchedule, step: Array) -> Any:
    return lr(step) if callable(lr) else lr
