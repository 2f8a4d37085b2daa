"""What every task offers."""

import abc
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from burnjax import metrics
from burnjax.core import InputError, Module
from burnjax.core.errors import suggest
from burnjax.run.preprocessing import Preprocessing
from burnjax.train._internal import Loss, RolloutFn


class NamedMetric(NamedTuple):
    name: str
    make: Callable[..., metrics.Metric]
    pattern: str = ""  # For a family, of which `name` is an example. `make` gets its groups.


class Setup(NamedTuple):
    options: Any  # The `[train]` table.
    model: Module
    initial_model: Callable[[], Module]  # Before any training.


class Method(NamedTuple):
    """How a task trains. `with_facts` adds to the loaders' batches what costs time to compute."""

    loss: Loss
    rollout: RolloutFn | None = None
    with_facts: Callable[[dict[str, Any]], dict[str, Any]] = dict
    default_metrics: Sequence[str] | None = None  # In place of the task's.
    initial_metrics: Sequence[str] = ()  # Those whose baseline is the initial model's score.


TASKS: dict[str, type["Task"]] = {}


class Task(abc.ABC):
    """Decides a run's loss, its metrics and the form of its answers."""

    name: ClassVar[str]  # A run's `preprocessing.json` stores it.
    heads: ClassVar[Sequence[str]] = ()  # Those of the models that it can train.
    default_metrics: ClassVar[Sequence[str]] = ()
    has_targets: ClassVar[bool] = False  # Whether a batch is a pair `(inputs, targets)`.
    baseline_name: ClassVar[str] = ""
    problem_type: ClassVar[str] = ""  # As transformers calls it.
    options: ClassVar[Mapping[str, Any]] = {}  # Keys of `[train]` that it takes, with defaults.

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing

    @abc.abstractmethod
    def default_loss(self) -> Loss: ...

    def options_for(self, given: Any) -> Mapping[str, Any]:
        """Return those of `options` that have an effect beside the `given` ones."""
        return self.options

    def method(self, setup: Setup) -> Method:
        return Method(self.default_loss())

    @abc.abstractmethod
    def _metrics(self) -> list[NamedMetric]:
        """Return all that `train.metrics` may name."""

    def prepare_batch(self, batch: Any) -> Any:
        """Turn a batch of a dataset into one for the loss."""
        return batch

    def for_metrics(self, loss: Loss) -> Loss:
        """Return `loss`, with its predictions and targets as the metrics should see them."""
        return loss

    def metric(self, name: str) -> metrics.Metric:
        choices = self._metrics()
        for each in choices:
            if match := re.fullmatch(each.pattern or each.name, name):
                return each.make(*match.groups())
        raise InputError(
            f"train.metrics has {name!r}, but {self.name} has no such. "
            + suggest(name, (each.name for each in choices))
        )

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        """Return the default metrics of a model that knows only the `training` targets."""
        return {}

    def generated_scores(self, model: Any, dataset: Any, options: Any) -> dict[str, float]:
        """Return the scores that need the model to generate, which a run takes only at its end."""
        return {}

    def for_inference(self, model: Any, options: Any) -> Any:
        """Return the trained model, with the defaults for generating that `[train]` asks for."""
        return model

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]] | None:
        """Return what the data is, and the heads of the models that take it. None allows all."""
        return None

    def d_output(self) -> int | None:
        return None

    def unscale_outputs(self, outputs: Any) -> Any:
        return outputs

    def answers(self, outputs: NDArray[Any]) -> Iterator[Any]:
        """Yield what `predict` prints for each row of outputs. Only a task with targets has any."""
        raise TypeError(f"{self.name} has no answers to print.")


class Supervised(Task):
    """A task whose model maps each row to `d_output` numbers, whatever they mean."""

    has_targets = True
    heads = (
        *("sequence_classification", "image_classification"),
        *("tabular_classification", "time_series_classification"),
    )

    def prepare_batch(self, batch: Any) -> Any:
        inputs, targets = batch
        return self.preprocessing.inputs(inputs), self.scale_targets(targets)

    def scale_targets(self, targets: Any) -> Any:
        return targets

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        if are_tokens:
            return "tokens with a target", ["sequence_classification"]
        shape, heads = self.preprocessing.input_shape, ["tabular_classification"]
        if len(shape) > 1:
            heads.append("time_series_classification")
        if len(shape) == 3:
            heads.append("image_classification")
        return f"numbers in rows of shape {shape}", heads


def task_of(preprocessing: Preprocessing) -> Task:
    if (name := preprocessing.task) not in TASKS:
        raise InputError(f"The run's task is {name!r}, which burnjax lacks. {suggest(name, TASKS)}")
    return TASKS[name](preprocessing)
