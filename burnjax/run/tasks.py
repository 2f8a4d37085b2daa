"""What a run learns to do, which decides its loss, its metrics and the form of its answers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import scipy.special
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax.core import InputError, Module
from burnjax.core.errors import suggest
from burnjax.train._internal import Loss

if TYPE_CHECKING:
    from burnjax.run.preprocessing import Preprocessing


class NamedMetric(NamedTuple):
    name: str
    make: Callable[..., metrics.Metric]
    pattern: str = ""  # For a family, of which `name` is an example. `make` gets its groups.


class Task:
    """The base class is the user's own task, whose batches reach their loss as they are."""

    name: ClassVar[str] = "custom"
    default_metrics: ClassVar[Sequence[str]] = ()
    has_targets: ClassVar[bool] = False  # Whether a batch is a pair `(inputs, targets)`.

    def default_loss(self) -> Loss:
        raise InputError("train.loss is required, since the items are not (inputs, target) pairs.")

    def for_metrics(self, loss: Loss, preprocessing: "Preprocessing") -> Loss:
        """Return `loss`, with its predictions and targets as the metrics should see them."""
        return loss

    def metric(self, name: str, preprocessing: "Preprocessing") -> metrics.Metric:
        choices = self._metrics(preprocessing)
        for each in choices:
            if match := re.fullmatch(each.pattern or each.name, name):
                return each.make(*match.groups())
        raise InputError(
            f"train.metrics has {name!r}, but {self.name} has no such. "
            + suggest(name, (each.name for each in choices))
        )

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        others = (*LANGUAGE_MODELLING._metrics(preprocessing), *REGRESSION._metrics(preprocessing))
        return [NamedMetric("accuracy", metrics.Accuracy), *others]

    def fitting_models(self, preprocessing: "Preprocessing") -> tuple[str, list[str]] | None:
        """Return what the data is, and the kinds of ready model that take it. None allows all."""
        return None

    def d_output(self, preprocessing: "Preprocessing") -> int | None:
        return None

    def scale_targets(self, targets: Any, preprocessing: "Preprocessing") -> Any:
        return targets

    def unscale_outputs(self, outputs: Any, preprocessing: "Preprocessing") -> Any:
        return outputs

    def answers(self, outputs: NDArray[Any], preprocessing: "Preprocessing") -> Iterator[Any]:
        """Yield what `predict` prints for each row of outputs. Only a task with targets has any."""
        raise TypeError(f"{self.name} has no answers to print.")


class LanguageModelling(Task):
    name, default_metrics = "language_modelling", ("perplexity",)

    def default_loss(self) -> Loss:
        return train.language_modelling

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        return [NamedMetric("perplexity", metrics.Perplexity)]

    def fitting_models(self, preprocessing: "Preprocessing") -> tuple[str, list[str]]:
        return "text to continue", ["gpt", "llama"]


class _Supervised(Task):
    has_targets = True

    def fitting_models(self, preprocessing: "Preprocessing") -> tuple[str, list[str]]:
        if preprocessing.vocab_size is not None:
            return TOKENS_WITH_A_TARGET
        rank = len(preprocessing.input_shape)
        for_images = ["convnet", "resnet", "mobilenet", "vit"] if rank == 3 else []
        kinds = ["mlp", *["lstm"] * (rank > 1), *for_images]
        return f"numbers in rows of shape {preprocessing.input_shape}", kinds


class Classification(_Supervised):
    name, default_metrics = "classification", ("accuracy",)

    def default_loss(self) -> Loss:
        return train.classification

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        classes = len(preprocessing.classes)
        average: Any = "binary" if classes == 2 else "macro"
        return [
            NamedMetric("accuracy", metrics.Accuracy),
            NamedMetric(
                "top_5_accuracy", lambda k: metrics.TopKAccuracy(int(k)), r"top_([1-9]\d*)_accuracy"
            ),
            NamedMetric("precision", lambda: metrics.Precision(classes, average=average)),
            NamedMetric("recall", lambda: metrics.Recall(classes, average=average)),
            NamedMetric(
                "f1",
                lambda beta: metrics.FBeta(classes, float(beta), average=average),
                r"f(\d+(?:\.\d+)?)",
            ),
            NamedMetric("auroc", lambda: metrics.Auroc(classes)),
            NamedMetric("confusion_matrix", lambda: metrics.ConfusionMatrix(classes)),
        ]

    def d_output(self, preprocessing: "Preprocessing") -> int:
        return len(preprocessing.classes)

    def answers(self, outputs: NDArray[Any], preprocessing: "Preprocessing") -> Iterator[Any]:
        classes = preprocessing.classes
        with np.errstate(invalid="ignore"):
            rows = scipy.special.softmax(outputs, 1)
        for row in rows:
            rounded = (float(f"{each:.7g}") for each in row)  # All that float32 logits give.
            probabilities = dict(zip(classes, rounded, strict=True))
            yield {"prediction": classes[row.argmax()], "probabilities": probabilities}


class Regression(_Supervised):
    """The model learns standardized targets. Its metrics and answers are in the data's units."""

    name, default_metrics = "regression", ("mae", "rmse", "r2")

    def default_loss(self) -> Loss:
        return train.regression

    def for_metrics(self, loss: Loss, preprocessing: "Preprocessing") -> Loss:
        def in_target_units(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if getattr(output, "predictions", None) is None or output.targets is None:
                return output
            predictions, targets = map(preprocessing.in_target_units, output[1:3])
            return output._replace(predictions=predictions, targets=targets)

        return in_target_units

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        return [
            NamedMetric("mae", metrics.Mae),
            NamedMetric("rmse", metrics.Rmse),
            NamedMetric("r2", lambda: metrics.R2(*preprocessing.target_shape[-1:])),
        ]

    def d_output(self, preprocessing: "Preprocessing") -> int:
        return math.prod(preprocessing.target_shape)

    def scale_targets(self, targets: Any, preprocessing: "Preprocessing") -> Any:
        if preprocessing.table is not None:
            return targets  # A table's encoder has scaled them, as it has the inputs.
        mean, std = np.array(preprocessing.target_mean), preprocessing.target_std
        return ((targets - mean) / std).astype(np.float32)

    def unscale_outputs(self, outputs: Any, preprocessing: "Preprocessing") -> Any:
        return preprocessing.in_target_units(outputs)

    def answers(self, outputs: NDArray[Any], preprocessing: "Preprocessing") -> Iterator[Any]:
        values = preprocessing.in_target_units(outputs, np.float64).tolist()
        return ({"prediction": value} for value in values)


TOKENS_WITH_A_TARGET = "tokens with a target", ["transformer_classifier", "bert", "llama"]

CLASSIFICATION, REGRESSION = Classification(), Regression()
LANGUAGE_MODELLING, CUSTOM = LanguageModelling(), Task()
# A run's `preprocessing.json` stores these names.
TASKS = {task.name: task for task in (CLASSIFICATION, REGRESSION, LANGUAGE_MODELLING, CUSTOM)}
