"""The Learner's options, which are also the keys of a config's `[train]` table."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from burnjax.core import Config

ComputePrecision = Literal["float32", "bfloat16", "float16"]
Sharding = Literal["data", "fsdp"]


class StepOptions(Config):
    precision: ComputePrecision = Field(
        default="float32",
        description="Mixed precision: the dtype that layers compute in. Weights keep their own.",
    )
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        default=None,
        description="Validate and return an exponential moving average (EMA) of the weights, "
        "with this decay.",
    )
    activation_checkpointing: bool = Field(
        default=False,
        description="Save memory by computing each block of the model again in the backward pass.",
    )


class LearnerOptions(StepOptions):
    epochs: PositiveInt = Field(default=1, description="Passes over the training data.")
    max_steps: Annotated[int, Field(gt=0, lt=2**31)] | None = Field(
        default=None, description="Train for this many steps, in place of `epochs`."
    )
    accumulate: PositiveInt = Field(
        default=1, description="Gradient accumulation: the batches that make up one step."
    )
    pad_batches: bool | None = Field(
        default=None,
        description="Pad a short batch, to spare a compilation. That is wrong if the model or the "
        "loss mixes rows, so by default only a ready model with a ready loss is padded.",
    )
    validate_every: PositiveInt | None = Field(
        default=None, description="Steps between validations, besides the one after each epoch."
    )
    log_every: PositiveInt | None = Field(
        default=None,
        description="Steps between extra lines of the history, whose split is `steps`.",
    )
    checkpoint_every: PositiveInt | None = Field(
        default=None,
        description="Steps between checkpoints, besides those after epochs and validations.",
    )
    keep_checkpoints: PositiveInt = Field(
        default=2, description="How many of the newest checkpoints stay, besides the best."
    )
    monitor: str = Field(
        default="loss",
        description="The metric that decides which model is best, on the validation data.",
    )
    min_delta: NonNegativeFloat = Field(
        default=0.0, description="By how much the monitored metric must improve to count."
    )
    patience: PositiveInt | None = Field(
        default=None,
        description="Early stopping: end after this many validations without an improvement.",
    )
    restore_best: bool | None = Field(
        default=None,
        description="End with the best model, not the last. By default, if `patience` is set.",
    )
    mesh: dict[Literal["data", "fsdp", "tensor"], PositiveInt] | None = Field(
        default=None,
        description="[The sizes of the axes](distributed.md) over the devices of all processes, "
        "as in `{fsdp = 4, tensor = 2}`.",
    )
    devices: PositiveInt | Literal["all"] | None = Field(
        default=None,
        description="Short for a mesh of one axis: how many devices of each process share a "
        "batch. By default, one.",
    )
    sharding: Sharding = Field(
        default="data",
        description="That axis. `fsdp` also splits the weights and the optimizer's state.",
    )
    deterministic: bool = Field(
        default=False,
        description="On a GPU, use XLA's deterministic ops and keep its autotuning results, so "
        "that a resume is exact. It may be slower. A CPU or a TPU needs none of this.",
    )

    @model_validator(mode="after")
    def _check_mesh(self) -> Self:
        if self.mesh and (self.devices or self.sharding != "data"):
            raise ValueError("devices and sharding are short for a mesh. Give them or mesh.")
        return self

    def devices_of_each(self, processes: int = 1) -> int | str | None:
        return max(math.prod(self.mesh.values()) // processes, 1) if self.mesh else self.devices

    @property
    def restores_best(self) -> bool:
        return self.patience is not None if self.restore_best is None else self.restore_best


# A resumed run may change these, which do not alter what it computes. It may also be longer.
FREE_ON_RESUME = (
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "mesh",
    "devices",
    "sharding",
    "activation_checkpointing",
    "pad_batches",
    "deterministic",
)
