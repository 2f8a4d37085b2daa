"""The tables of a run's config, and what each kind builds."""

import abc
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from burnjax import data, models
from burnjax.core import Config
from burnjax.core.backends import DEFAULT_BACKEND, check_backend_name
from burnjax.core.config import FractionBelowOne
from burnjax.run import optimizing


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


class Train(Config):
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 64
    checkpoint_every: PositiveInt | None = None
    devices: Literal[1] = 1


KINDS: dict[str, dict[str, type[Config]]] = {
    "data": {"digits": Digits, "idx": Idx, "mnist": Mnist, "fashion_mnist": FashionMnist},
    "model": {
        "mlp": models.MlpConfig,
        "convnet": models.ConvNetConfig,
        "resnet": models.ResNetConfig,
        "mobilenet": models.MobileNetConfig,
        "lstm": models.LstmNetConfig,
    },
    "optimizer": {
        "adamw": optimizing.AdamW,
        "adam": optimizing.Adam,
        "sgd": optimizing.Sgd,
        "adagrad": optimizing.AdaGrad,
        "rmsprop": optimizing.RmsProp,
        "adan": optimizing.Adan,
        "muon": optimizing.Muon,
    },
    "schedule": {
        "cosine": optimizing.Cosine,
        "constant": optimizing.Constant,
        "linear": optimizing.Linear,
        "exponential": optimizing.Exponential,
        "step": optimizing.Step,
        "noam": optimizing.Noam,
    },
}
DEFAULT_KINDS = {"optimizer": "adamw", "schedule": "cosine"}
DECIDED_BY_DATA = ("input_shape", "d_output")
