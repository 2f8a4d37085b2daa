"""What the optimizers share: the check of the rate, and the steps that come before the update."""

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
    """Adds `penalty * weight` to the gradient. An optimizer also takes the bare number."""

    penalty: NonNegativeFloat


WeightDecay = Annotated[WeightDecayConfig, or_a_number_for("penalty")]


class OptimizerConfig(Config):
    @abc.abstractmethod
    def _steps(self, lr: optax.ScalarOrSchedule) -> Steps: ...

    def init(self, lr: optax.ScalarOrSchedule) -> Transformation:
        """Return an optax transformation. `lr` is a number, or a function of the step.

        Its state and its updates are in at least float32, whatever the weights' dtype.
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


def over_root(values: Any, squares: Any, epsilon: float) -> Any:
    return jax.tree.map(lambda x, square: x / (jnp.sqrt(square) + epsilon), values, squares)


def rate_at(lr: optax.ScalarOrSchedule, step: Array) -> Any:
    return lr(step) if callable(lr) else lr
