"""The tables of a run's config, and what each kind builds."""

import abc
from typing import Annotated, Literal

import optax
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from burnjax import data, models, optim
from burnjax.core import Config
from burnjax.core.backends import DEFAULT_BACKEND, check_backend_name
from burnjax.core.config import FractionBelowOne


class TopLevel(Config):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    backend: str = DEFAULT_BACKEND

    _check_backend = field_validator("backend")(check_backend_name)


class DataSection(Config):
    valid_fraction: FractionBelowOne = 0.1

    @abc.abstractmethod
    def load(self) -> data.LabelledImages: ...


class Digits(DataSection):
    def load(self) -> data.LabelledImages:
        return data.load_digits()


class Idx(DataSection):
    path: str = Field(kw_only=True)

    def load(self) -> data.LabelledImages:
        return data.load_idx(self.path)


class Mnist(DataSection):
    path: str | None = None

    def load(self) -> data.LabelledImages:
        return data.load_mnist(self.path)


class FashionMnist(Mnist):
    def load(self) -> data.LabelledImages:
        return data.load_fashion_mnist(self.path)


class AdamW(optim.AdamWConfig):
    lr: PositiveFloat = 3e-3


class ScheduleSection(Config):
    @abc.abstractmethod
    def init(self, lr: float, steps: int) -> optax.ScalarOrSchedule: ...


class Constant(ScheduleSection):
    def init(self, lr: float, steps: int) -> optax.ScalarOrSchedule:
        return lr


class Cosine(ScheduleSection):
    warmup_fraction: FractionBelowOne = 0.1
    min_lr: NonNegativeFloat = 0.0

    def init(self, lr: float, steps: int) -> optax.ScalarOrSchedule:
        warmup = int(self.warmup_fraction * steps)
        return optim.CosineAnnealingLrSchedulerConfig(
            lr, steps - warmup, min_lr=self.min_lr, warmup_steps=warmup
        ).init()


class Train(Config):
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 64
    checkpoint_every: PositiveInt | None = None
    devices: Literal[1] = 1


KINDS: dict[str, dict[str, type[Config]]] = {
    "data": {"digits": Digits, "idx": Idx, "mnist": Mnist, "fashion_mnist": FashionMnist},
    "model": {"mlp": models.MlpConfig, "convnet": models.ConvNetConfig},
    "optimizer": {"adamw": AdamW},
    "schedule": {"cosine": Cosine, "constant": Constant},
}
DEFAULT_KINDS = {"optimizer": "adamw", "schedule": "cosine"}
DECIDED_BY_DATA = ("input_shape", "d_output")
