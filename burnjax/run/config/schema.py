"""The tables of a run's config, and what each kind builds."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from burnjax.core import Config
from burnjax.core.backend_registry import DEFAULT_BACKEND, check_backend_name
from burnjax.core.config import Fraction
from burnjax.run.config import optimizer
from burnjax.run.config.data import (
    chat,
    image_table,
    images,
    npz,
    pairs,
    seq2seq,
    speech,
    tabular,
    tagged_tokens,
    text,
    tokens,
)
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


class TaskOptions(Config):
    """The keys that only some tasks take. Each of those has its own defaults."""

    beta: NonNegativeFloat | None = Field(
        default=None,
        description="How close the model stays to its reference. By default 0.1 for DPO, and for "
        "GRPO's KL penalty 0.04.",
    )
    reward: str | tuple[str, ...] | None = Field(
        default=None,
        description="For GRPO: `package.module:function`, or several, whose rewards are summed.",
    )
    num_generations: Annotated[int, Field(ge=2)] | None = Field(
        default=None, description="For GRPO: the completions of each prompt. By default, 8."
    )
    max_new_tokens: PositiveInt | None = Field(
        default=None, description="For GRPO: the most tokens in a completion. By default, 256."
    )
    temperature: PositiveFloat | None = Field(
        default=None, description="That of GRPO's sampling, or of distillation. By default, 1."
    )
    teacher: str | None = Field(
        default=None,
        description="[Distil](post-training.md#distillation) this language model: a folder, a run, "
        "or a name on the Hub.",
    )
    alpha: Fraction | None = Field(
        default=None, description="The teacher's share in distillation's loss. By default, 1."
    )
    num_beams: PositiveInt | None = Field(
        default=None,
        description="For text pairs and speech: the width of the beam search that writes the texts "
        "to score and to predict. By default, the model's own, which is usually 1.",
    )

    @field_validator("reward")
    @classmethod
    def _check_reward(cls, given: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        for name in [given] if isinstance(given, str) else given or ():
            if not is_plugin(name):
                raise ValueError(f"got {name!r}, but expected 'package.module:function'.")
        return given


class Train(TaskOptions, LearnerOptions):
    epochs: PositiveInt = Field(
        default=10,
        description="Passes over the training data. A table has [its own](tables.md#training), "
        "and token files have 1.",
    )
    batch_size: PositiveInt = Field(
        default=64, description="Rows in a batch, over all devices together. For GRPO, the prompts."
    )
    loss: str | None = Field(
        default=None, description="Your own, as `package.module:function`. By default, the task's."
    )
    metrics: tuple[str, ...] = Field(
        default=(),
        description="Besides the usual ones: `top_5_accuracy` (or any k), `precision`, `recall`, "
        "`f1` (or any beta), `auroc`, `auc_pr` (average precision), `matthews_correlation`, "
        "`confusion_matrix`, `hamming_score` (multilabel), or `package.module:Metric`.",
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
        "tokens": tokens.Tokens,
        "chat": chat.Chats,
        "preferences": chat.Preferences,
        "prompts": chat.Prompts,
        "seq2seq": seq2seq.Seq2Seq,
        "tagged_tokens": tagged_tokens.TaggedTokens,
        "speech": speech.Speech,
        "text_pairs": pairs.TextPairs,
        "image_text_pairs": pairs.ImageTextPairs,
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
