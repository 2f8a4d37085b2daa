"""The objective: the loss, optimizers, metrics and step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import optax
from jax import Array

from burnjax.core import InputError, Module, Param
from burnjax.core.errors import suggest
from burnjax.core.flatten import FlatModule
from burnjax.metrics import Metric
from burnjax.train.output import RESERVED_NAMES, Loss, Output
from burnjax.train.step.state import ArraysById, TrainState


class Update(Protocol):
    """What a Learner's `train_step` gets as `update(state, loss, batch, optimizer=None)`.

    It takes one optimizer step on `loss(state.model, batch)`, and returns the new state and the
    loss's `Output`. `optimizer` is a key of the Learner's dict of them, and only that submodule's
    Params change. Each call gives the loss new random keys, also inside `jax.lax.scan`.
    """

    def __call__(
        self, state: TrainState, loss: Loss, batch: Any, optimizer: str | None = None
    ) -> tuple[TrainState, Output]: ...


TrainStep = Callable[[TrainState, Any, Array, Update], tuple[TrainState, Output]]
RolloutFn = Callable[[Any, Any, Array], Sequence[Any]]
Optimizers: TypeAlias = optax.GradientTransformation | Mapping[str, optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: Loss
    optimizer: Optimizers
    metrics: Sequence[Metric]
    schedule: optax.Schedule | None
    train_step: TrainStep | None = None
    rollout: RolloutFn | None = None

    def __post_init__(self) -> None:
        if self.rollout is not None and (self.train_step or not callable(self.rollout)):
            raise TypeError(
                f"Got rollout={self.rollout!r:.60}, but expected a function such as train.Rollout, "
                "and no train_step beside it."
            )
        if isinstance(self.optimizer, Mapping) and self.train_step is None:
            raise TypeError(
                "Got a dict of optimizers, which needs a Learner with a train_step that says when "
                "each updates. To descend one loss with several, join them with optim.groups."
            )
        for optimizer in self.optimizers.values() or [self.optimizer]:
            if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
                raise TypeError(
                    f"Got the optimizer {optimizer!r}, but expected an optax transformation, "
                    "such as optim.AdamWConfig().init(1e-3)."
                )
        names = list(RESERVED_NAMES)
        for metric in self.metrics:
            if not isinstance(metric, Metric) or metric.name in names:
                raise ValueError(
                    f"Got the metric {metric!r}, but expected an instance, such as "
                    f"metrics.Accuracy(), whose name is none of {', '.join(names)}."
                )
            names.append(metric.name)

    @property
    def optimizers(self) -> dict[str | None, optax.GradientTransformation]:
        """By the path of the submodule that each trains. None stands for the whole model."""
        given: Any = self.optimizer
        return dict(given) if isinstance(given, Mapping) else {None: given}


def params_under(model: Module, path: str | None) -> ArraysById:
    """Return those of `model.params()` that a submodule has, also through a tie."""
    if path is None:
        return model.params()
    leaves = [x for x in FlatModule(model).variables(Param) if x.content.trainable]
    ids = {x.id for x in leaves if any(f"{id}.".startswith(f"{path}.") for id in x.ids)}
    own = {id: array for id, array in model.params().items() if id in ids}
    if not own:
        fields = dict.fromkeys(id.partition(".")[0] for leaf in leaves for id in leaf.ids)
        raise InputError(
            f"The optimizer {path!r} has nothing to train: this {type(model).__name__} has no "
            f"trainable Param under that path. {suggest(path, fields)}"
        )
    return own
