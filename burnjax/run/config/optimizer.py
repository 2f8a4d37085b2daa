"""The `[optimizer]` and `[schedule]` tables."""

import abc
import math
from typing import Annotated, Any, Literal

import jax
import optax
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from burnjax import optim
from burnjax.core import Config
from burnjax.core.config import FractionBelowOne
from burnjax.optim._internal import Gamma, OptimizerConfig, Transformation, clip

LearningRate = Annotated[
    PositiveFloat, Field(description="The learning rate at the schedule's peak.")
]
WarmupFraction = Annotated[
    FractionBelowOne, Field(description="The share of the steps that warm up linearly.")
]
Factor = Annotated[Gamma, Field(description="What the rate is multiplied by.")]


class Group(Config):
    """A parameter group. Each weight belongs to the first group that matches it."""

    pattern: str | tuple[str, ...] = Field(description="Globs over the weights' ids.")
    lr: PositiveFloat | None = Field(default=None, description="By default, the optimizer's.")
    weight_decay: NonNegativeFloat | None = Field(default=None, description="Likewise.")


class OptimizerSection(OptimizerConfig):
    lr: LearningRate = 3e-3
    groups: tuple[Group, ...] = Field(default=(), description="Weights with another rate or decay.")

    def build(self, schedule: optax.Schedule) -> Transformation:
        """Each group follows the schedule from its own peak. Clipping sees all groups at once."""
        if not self.groups:
            return self.init(schedule)
        clippings = {key: value for key, value in self if key.endswith("_clipping")}
        unclipped = self.replace(**dict.fromkeys(clippings))

        def of(group: Group) -> Transformation:
            decay = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
            scale = (group.lr or self.lr) / self.lr
            return unclipped.replace(**decay).init(lambda step: scale * schedule(step))

        optimizers: dict[Any, Transformation] = {}
        for group in [*self.groups, Group("*")]:
            optimizers.setdefault(group.pattern, of(group))
        return optax.chain(*clip(next(iter(clippings.values()), None)), optim.groups(optimizers))


class AdamW(OptimizerSection, optim.AdamWConfig): ...


class Adam(OptimizerSection, optim.AdamConfig): ...


class Adan(OptimizerSection, optim.AdanConfig): ...


class Sgd(OptimizerSection, optim.SgdConfig):
    lr: LearningRate = 0.1


class AdaGrad(OptimizerSection, optim.AdaGradConfig):
    lr: LearningRate = 0.01


class RmsProp(OptimizerSection, optim.RmsPropConfig):
    lr: LearningRate = 3e-4


class Muon(OptimizerSection, optim.MuonConfig):
    """In a run, vectors go to AdamW, whose step size the matrices match."""

    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "match_rms_adamw"

    def init(self, lr: optax.ScalarOrSchedule) -> Transformation:
        optimizers = {"muon": super().init(lr), "adamw": optim.AdamWConfig(weight_decay=0).init(lr)}
        return optax.partition(
            optimizers, lambda tree: jax.tree.map(lambda x: "muon" if x.ndim > 1 else "adamw", tree)
        )


class ScheduleSection(Config):
    warmup_fraction: WarmupFraction = 0.1

    @abc.abstractmethod
    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        """`steps` are those after the warm-up."""

    def init(self, lr: float, steps: int) -> optax.Schedule:
        warmup = int(self.warmup_fraction * steps)
        return self._config(lr, steps - warmup, warmup).init()


class Constant(ScheduleSection):
    """Stays at `optimizer.lr`."""

    warmup_fraction: WarmupFraction = 0.0

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        return optim.ConstantLrSchedulerConfig(lr, warmup_steps=warmup)


class Cosine(ScheduleSection):
    """Falls along half a cosine, to `min_lr` at the last step."""

    min_lr: NonNegativeFloat = Field(default=0.0, description="The rate at the last step.")

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        return optim.CosineAnnealingLrSchedulerConfig(
            lr, steps, min_lr=self.min_lr, warmup_steps=warmup
        )


class Linear(Cosine):
    """Falls in a straight line, to `min_lr` at the last step."""

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        return optim.LinearLrSchedulerConfig(lr, self.min_lr, steps, warmup_steps=warmup)


class Exponential(ScheduleSection):
    """Multiplies the rate by `gamma` after each step."""

    gamma: Factor = Field(kw_only=True)

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        return optim.ExponentialLrSchedulerConfig(lr, self.gamma, warmup_steps=warmup)


class StepDecay(ScheduleSection):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    step_size: PositiveInt = Field(kw_only=True, description="The steps between two changes.")
    gamma: Factor = 0.1

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        return optim.StepLrSchedulerConfig(
            lr, self.step_size, gamma=self.gamma, warmup_steps=warmup
        )


class Noam(ScheduleSection):
    """Falls as one over the square root of the step."""

    def _config(self, lr: float, steps: int, warmup: int) -> Any:
        peak = max(warmup, 1)
        return optim.NoamLrSchedulerConfig(lr * math.sqrt(peak), warmup_steps=peak, model_size=1)
