"""Learning-rate schedules."""

from typing import Self

import optax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnjax.core import Config


class CosineAnnealingLrSchedulerConfig(Config):
    """Falls from `initial_lr` to `min_lr` along half a cosine in `num_iters` steps, and stays.

    `warmup_steps` more steps come first, in which the rate climbs evenly towards `initial_lr`.
    """

    initial_lr: PositiveFloat
    num_iters: PositiveInt
    min_lr: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_lr > self.initial_lr:
            raise ValueError(
                f"min_lr is {self.min_lr}, but should be at most initial_lr, {self.initial_lr}."
            )
        return self

    def init(self) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(
            init_value=self.initial_lr / (self.warmup_steps + 1),  # No step is wasted at rate 0.
            peak_value=self.initial_lr,
            warmup_steps=self.warmup_steps,
            decay_steps=self.warmup_steps + self.num_iters,
            end_value=self.min_lr,
        )
