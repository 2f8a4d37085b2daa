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
    """A schedule that can start with a warm-up.

    Attributes:
        warmup_steps: The length of a linear warm-up towards the first rate. These steps come before
            the schedule's own.
        initial_lr: The learning rate at the first step after the warm-up.
        kind: The name that stands for this schedule in JSON.
    """

    warmup_steps: NonNegativeInt = Field(default=0, kw_only=True)

    @abc.abstractmethod
    def _schedule(self) -> optax.Schedule: ...

    def init(self) -> optax.Schedule:
        """Return the schedule: a function from the step, counted from 0, to the learning rate."""
        schedule, warmup = self._schedule(), self.warmup_steps

        def rate(step: Any) -> Any:
            step = jnp.asarray(step, float)
            share = jnp.minimum((step + 1) / (warmup + 1), 1)  # No step is wasted at rate 0.
            return share * schedule(jnp.maximum(step - warmup, 0))

        return rate


class ConstantLrSchedulerConfig(_WithWarmup):
    """Keeps one learning rate.

    Attributes:
        lr: That rate.
    """

    lr: PositiveFloat
    kind: Literal["constant"] = "constant"

    def _schedule(self) -> optax.Schedule:
        return optax.constant_schedule(self.lr)


class LinearLrSchedulerConfig(_WithWarmup):
    """Goes from `initial_lr` to `final_lr` in a straight line, and stays there.

    Attributes:
        final_lr: The learning rate at the end.
        num_iters: The number of steps that it takes to get there, after the warm-up.
    """

    initial_lr: NonNegativeFloat
    final_lr: NonNegativeFloat
    num_iters: PositiveInt
    kind: Literal["linear"] = "linear"

    def _schedule(self) -> optax.Schedule:
        return optax.linear_schedule(self.initial_lr, self.final_lr, self.num_iters)


class ExponentialLrSchedulerConfig(_WithWarmup):
    """Exponential decay: `initial_lr * gamma ** step`. PyTorch's `ExponentialLR`.

    Attributes:
        gamma: The factor on the rate after each step, and not after each epoch.
    """

    initial_lr: PositiveFloat
    gamma: Gamma
    kind: Literal["exponential"] = "exponential"

    def _schedule(self) -> optax.Schedule:
        # Through the logarithm, since float32 would round a gamma of 0.99999999 to 1.
        return lambda step: self.initial_lr * jnp.exp(step * math.log(self.gamma))


class StepLrSchedulerConfig(_WithWarmup):
    """Step decay: `initial_lr * gamma ** (step // step_size)`. PyTorch's `StepLR`.

    Attributes:
        step_size: The number of steps between two changes of the rate.
        gamma: The factor on the rate at each change.
    """

    initial_lr: PositiveFloat
    step_size: PositiveInt
    gamma: PositiveFloat = 0.1
    kind: Literal["step"] = "step"

    def _schedule(self) -> optax.Schedule:
        return lambda step: self.initial_lr * self.gamma ** (step // self.step_size)


class CosineAnnealingLrSchedulerConfig(_WithWarmup):
    """Cosine decay from `initial_lr` to `min_lr`, where it stays. There are no restarts.

        lr = min_lr + (initial_lr - min_lr) * (1 + cos(π * step / num_iters)) / 2

    Attributes:
        num_iters: The number of steps that the decay takes, after the warm-up. PyTorch's `T_max`.
        min_lr: The learning rate at the end. PyTorch's `eta_min`.

    >>> schedule = optim.CosineAnnealingLrSchedulerConfig(1.0, 2, warmup_steps=1).init()
    >>> [round(float(schedule(step)), 3) for step in range(5)]
    [0.5, 1.0, 0.5, 0.0, 0.0]
    """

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
    """The original Transformer's schedule: a linear warm-up, and then inverse square root decay.

    With `n = step + 1`:

        lr = factor / sqrt(model_size) * min(1 / sqrt(n), n / warmup_steps ** 1.5)

    Attributes:
        factor: Scales the whole schedule. The peak is `factor / sqrt(model_size * warmup_steps)`.
        warmup_steps: The number of steps up to the peak.
        model_size: The model's width, `d_model`.
        kind: The name that stands for this schedule in JSON.
    """

    factor: PositiveFloat
    warmup_steps: PositiveInt = 4000
    model_size: PositiveInt = 512
    kind: Literal["noam"] = "noam"

    def init(self) -> optax.Schedule:
        """Return the schedule: a function from the step, counted from 0, to the learning rate."""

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
    """Combines the rates that several schedules give for the same step.

    Attributes:
        schedulers: The schedules' configs. They run at the same time, and not one after another.
        reduction: `"prod"`, `"sum"` or `"avg"` of their rates.
    """

    schedulers: Annotated[tuple[_Member, ...], Field(min_length=1)]
    reduction: Literal["prod", "sum", "avg"] = "prod"
    kind: Literal["composed"] = "composed"

    def _schedule(self) -> optax.Schedule:
        members = [config.init() for config in self.schedulers]
        combine: Any = {"prod": jnp.prod, "sum": jnp.sum, "avg": jnp.mean}[self.reduction]
        return lambda step: combine(jnp.stack([member(step) for member in members]), 0)
