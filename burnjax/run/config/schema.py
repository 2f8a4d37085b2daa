"""The tables of a run's config, and what each kind builds."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from burnjax.core import Config
from burnjax.core.backend_registry import DEFAULT_BACKEND, check_backend_name
from burnjax.run.config import optimizer
from burnjax.run.config.data import image_table, images, npz, tabular, text
from burnjax.run.config.kinds import ModelSchemas
from burnjax.run.plugins import is_plugin
from burnjax.train._internal import LearnerOptions


class TopLevel(Config):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(
        default=0,
        description="Decides the weights, the validation rows, the shuffling and dropout.",
    )
    backend: str = Field(default=DEFAULT_BACKEND, description="See [Ops](ops.md#backends).")
    python_path: tuple[str, ...] | None = Field(
        default=None, description="Folders to look in for your own code. By default, the config's."
    )

    _check_backend = field_validator("backend")(check_backend_name)


class Train(LearnerOptions):
    epochs: PositiveInt = Field(
        default=10,
        description="Passes over the training data. A table has [its own](tables.md#training).",
    )
    batch_size: PositiveInt = Field(
        default=64, description="Rows in a batch, over all devices together."
    )
    loss: str | None = Field(
        default=None, description="Your own, as `package.module:function`. By default, the task's."
    )
    metrics: tuple[str, ...] = Field(
        default=(),
        description="Besides the usual ones: `top_5_accuracy` (or any k), `precision`, `recall`, "
        "`f1` (or any beta), `auroc`, `auc_pr` (average precision), `confusion_matrix`, "
        "`hamming_score` (multilabel), or `package.module:Metric`.",
    )
    positive_class: str | int | float | bool | None = Field(
        default=None,
        description="Of two classes, the one that precision, recall, F-scores and `threshold` are "
        "of. By default 1, true or yes, and otherwise the rarer one.",
    )
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = Field(
        default=None,
        description="How much each class counts in the loss, as in `{fraud = 5}`. With `balanced`, "
        "all count the same in sum.",
    )
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        default=None,
        description="The decision threshold: the probability above which the positive class, or "
        "a label, is predicted. By default, 0.5.",
    )
    tensorboard: bool = Field(
        default=False, description="Write logs. Needs `burnjax[tensorboard]`."
    )

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, name: str | None) -> str | None:
        if name is not None and not is_plugin(name):
            raise ValueError(f"got {name!r}, but expected 'package.module:function'.")
        return name


KINDS: dict[str, Mapping[str, type[Config]]] = {
    "data": {
        "csv": tabular.Csv,
        "image_folder": images.ImageFolder,
        "image_table": image_table.ImageTable,
        "text": text.Text,
        "npz": npz.Npz,
        "digits": images.Digits,
        "idx": images.Idx,
        "mnist": images.Mnist,
        "fashion_mnist": images.FashionMnist,
    },
    "model": ModelSchemas(),
    "optimizer": {
        "adamw": optimizer.AdamW,
        "adam": optimizer.Adam,
        "sgd": optimizer.Sgd,
        "adagrad": optimizer.AdaGrad,
        "rmsprop": optimizer.RmsProp,
        "adan": optimizer.Adan,
        "muon": optimizer.Muon,
    },
    "schedule": {
        "cosine": optimizer.Cosine,
        "constant": optimizer.Constant,
        "linear": optimizer.Linear,
        "exponential": optimizer.Exponential,
        "step": optimizer.StepDecay,
        "noam": optimizer.Noam,
    },
}
SECTIONS = (*KINDS, "train")
DEFAULT_KINDS = {"optimizer": "adamw", "schedule": "cosine"}
DECIDED_BY_DATA = ("input_shape", "d_output", "vocab_size")
