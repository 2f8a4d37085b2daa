"""Learning-rate schedules. `init` returns a function of the step, which counts from 0."""

import abc
import math
from typing import Annotated, Any, Literal, Self, Union

import jax.numpy as jnp
import optax
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from burnjax.core import Config
from burnjax.core.config import chosen_by_kind

Gamma = Annotated[float, Field(gt=0, le=1)]


class _WithWarmup(Config):
    warmup_steps: NonNegativeInt = Field(default=0, kw_only=True)

    @abc.abstractmethod
    def _schedule(self) -> optax.Schedule: ...

    def init(self) -> optax.Schedule:
        """`warmup_steps` more steps come first, which climb evenly towards the first rate."""
        schedule, warmup = self._schedule(), self.warmup_steps

        def rate(step: Any) -> Any:
            step = jnp.asarray(step, float)
            share = jnp.minimum((step + 1) / (warmup + 1), 1)  # No step is wasted at rate 0.
            return share * schedule(jnp.maximum(step - warmup, 0))

        return rate


class ConstantLrSchedulerConfig(_WithWarmup):
    lr: PositiveFloat
    kind: Literal["constant"] = "constant"

    def _schedule(self) -> optax.Schedule:
        return optax.constant_schedule(self.lr)


class LinearLrSchedulerConfig(_WithWarmup):
    """Goes from `initial_lr` to `final_lr` in `num_iters` even steps, and stays."""

    initial_lr: NonNegativeFloat
    final_lr: NonNegativeFloat
    num_iters: PositiveInt
    kind: Literal["linear"] = "linear"

    def _schedule(self) -> optax.Schedule:
        return optax.linear_schedule(self.initial_lr, self.final_lr, self.num_iters)


class ExponentialLrSchedulerConfig(_WithWarmup):
    """Multiplies the rate by `gamma` after each step."""

    initial_lr: PositiveFloat
    gamma: Gamma
    kind: Literal["exponential"] = "exponential"

    def _schedule(self) -> optax.Schedule:
        # Through the logarithm, since float32 would round a gamma of 0.99999999 to 1.
        return lambda step: self.initial_lr * jnp.exp(step * math.log(self.gamma))


class StepLrSchedulerConfig(_WithWarmup):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    initial_lr: PositiveFloat
    step_size: PositiveInt
    gamma: PositiveFloat = 0.1
    kind: Literal["step"] = "step"

    def _schedule(self) -> optax.Schedule:
        return lambda step: self.initial_lr * self.gamma ** (step // self.step_size)


class CosineAnnealingLrSchedulerConfig(_WithWarmup):
    """Falls from `initial_lr` to `min_lr` along half a cosine in `num_iters` steps, and stays."""

    initial_lr: PositiveFloat
    num_iters: PositiveInt
    min_lr: NonNegativeFloat = 0.0
    kind: Literal["cosine"] = "cosine"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_lr > self.initial_lr:
            raise ValueError(
                f"min_lr is {self.min_lr}, but should be at most initial_lr, {self.initial_lr}."
            )
        return self

    def _schedule(self) -> optax.Schedule:
        floor = self.min_lr / self.initial_lr
        return optax.cosine_decay_schedule(self.initial_lr, self.num_iters, floor)


class NoamLrSchedulerConfig(Config):
    """Climbs to `factor / sqrt(model_size * warmup_steps)`, then falls as `1 / sqrt(step)`."""

    factor: PositiveFloat
    warmup_steps: PositiveInt = 4000
    model_size: PositiveInt = 512
    kind: Literal["noam"] = "noam"

    def init(self) -> optax.Schedule:
        def rate(step: Any) -> Any:
            number = jnp.asarray(step, float) + 1
            shape = jnp.minimum(number**-0.5, number * self.warmup_steps**-1.5)
            return self.factor * self.model_size**-0.5 * shape

        return rate


_Single = (
    ConstantLrSchedulerConfig
    | LinearLrSchedulerConfig
    | ExponentialLrSchedulerConfig
    | StepLrSchedulerConfig
    | CosineAnnealingLrSchedulerConfig
    | NoamLrSchedulerConfig
)
_Member = Annotated[
    Union[_Single, "ComposedLrSchedulerConfig"],
    chosen_by_kind(lambda: _Single | ComposedLrSchedulerConfig),
]


class ComposedLrSchedulerConfig(_WithWarmup):
    """Runs schedules side by side, and takes the product, sum or average of their rates."""

    schedulers: Annotated[tuple[_Member, ...], Field(min_length=1)]
    reduction: Literal["prod", "sum", "avg"] = "prod"
    kind: Literal["composed"] = "composed"

    def _schedule(self) -> optax.Schedule:
        members = [config.init() for config in self.schedulers]
        combine: Any = {"prod": jnp.prod, "sum": jnp.sum, "avg": jnp.mean}[self.reduction]
        return lambda step: combine(jnp.stack([member(step) for member in members]), 0)
