"""What a run learns to do, which decides its loss, its metrics and the form of its answers."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from numpy.typing import NDArray

from burnjax import metrics, nn, train
from burnjax.core import InputError, Module
from burnjax.core.dtypes import upcast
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
    baseline_name: ClassVar[str] = ""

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

    def baseline(
        self, training: NDArray[Any], targets: NDArray[Any], preprocessing: "Preprocessing"
    ) -> dict[str, float]:
        """Return the default metrics of a model that knows only the `training` targets."""
        return {}

    def fitting_heads(
        self, preprocessing: "Preprocessing", are_tokens: bool
    ) -> tuple[str, list[str]] | None:
        """Return what the data is, and the heads of the models that take it. None allows all."""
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
    baseline_name = "the tokens' frequencies"

    def default_loss(self) -> Loss:
        return train.language_modelling

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        return [NamedMetric("perplexity", metrics.Perplexity)]

    def baseline(
        self, training: NDArray[Any], targets: NDArray[Any], preprocessing: "Preprocessing"
    ) -> dict[str, float]:
        if preprocessing.tokenizer is None or preprocessing.vocab_size is None:
            return {}
        seen, held = (_token_counts(x, preprocessing.vocab_size) for x in (training, targets))
        return {"perplexity": math.exp(-held @ np.log((seen + 1) / (seen + 1).sum()) / held.sum())}

    def fitting_heads(
        self, preprocessing: "Preprocessing", are_tokens: bool
    ) -> tuple[str, list[str]]:
        return "text to continue", ["causal_lm"]


def _token_counts(tokens: NDArray[Any], size: int) -> NDArray[Any]:
    chunks = np.array_split(tokens, len(tokens) // 2**22 + 1)  # They may not fit in memory.
    return np.asarray(sum(np.bincount(chunk, minlength=size) for chunk in chunks))


class _Supervised(Task):
    has_targets = True

    def fitting_heads(
        self, preprocessing: "Preprocessing", are_tokens: bool
    ) -> tuple[str, list[str]]:
        if are_tokens:
            return "tokens with a target", ["sequence_classification"]
        shape, heads = preprocessing.input_shape, ["tabular_classification"]
        if len(shape) > 1:
            heads.append("time_series_classification")
        if len(shape) == 3:
            heads.append("image_classification")
        return f"numbers in rows of shape {shape}", heads


class Classification(_Supervised):
    name, default_metrics = "classification", ("accuracy",)
    baseline_name = "always the commonest class"

    def default_loss(self) -> Loss:
        return train.classification

    def for_metrics(self, loss: Loss, preprocessing: "Preprocessing") -> Loss:
        if not preprocessing.class_weights and preprocessing.threshold is None:
            return loss

        def weighted_and_shifted(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if weights := preprocessing.class_weights:
                own = 1 if output.weight is None else output.weight
                output = output._replace(weight=own * jnp.array(weights)[batch[1]])
            if output.predictions is None:
                return output
            shift = self._shift(preprocessing)[None].astype(np.float32)
            return output._replace(predictions=upcast(output.predictions) + shift)

        return weighted_and_shifted

    def _shift(self, preprocessing: "Preprocessing") -> NDArray[np.float64]:
        """What to add to the logits, so that the highest is the class that the threshold picks."""
        is_positive = np.array(preprocessing.classes, object) == preprocessing.positive_class
        return np.where(is_positive, -_threshold_logit(preprocessing), 0)

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        classes = len(preprocessing.classes)
        positive = int(preprocessing.positive_class != preprocessing.classes[0])
        binary = {"average": "binary", "pos_label": positive} if classes == 2 else {}
        return [
            NamedMetric("accuracy", metrics.Accuracy),
            NamedMetric(
                "top_5_accuracy", lambda k: metrics.TopKAccuracy(int(k)), r"top_([1-9]\d*)_accuracy"
            ),
            *_metrics_by_class(classes, **binary),
            NamedMetric("confusion_matrix", lambda: metrics.ConfusionMatrix(classes)),
        ]

    def baseline(
        self, training: NDArray[Any], targets: NDArray[Any], preprocessing: "Preprocessing"
    ) -> dict[str, float]:
        return {"accuracy": float(np.mean(targets == np.bincount(training.astype(int)).argmax()))}

    def d_output(self, preprocessing: "Preprocessing") -> int:
        return len(preprocessing.classes)

    def answers(self, outputs: NDArray[Any], preprocessing: "Preprocessing") -> Iterator[Any]:
        classes, chosen = preprocessing.classes, (outputs + self._shift(preprocessing)).argmax(1)
        with np.errstate(invalid="ignore"):
            rows = scipy.special.softmax(outputs, 1)
        for index, row in zip(chosen, rows, strict=True):
            yield {"prediction": classes[index], "probabilities": _by_class(row, classes)}


class Multilabel(_Supervised):
    """The metrics pool the yes or no of every label and row: they are micro-averaged."""

    name, default_metrics = "multilabel", ("f1", "precision", "recall")
    baseline_name = "always the commonest labels"

    def default_loss(self) -> Loss:
        def multilabel(model: Module, batch: Any) -> train.Output:
            logits, loss = model(batch[0]), nn.BinaryCrossEntropyLossConfig(logits=True).init()
            return train.Output(loss(upcast(logits), batch[1], "none").mean(1), logits, batch[1])

        return multilabel

    def for_metrics(self, loss: Loss, preprocessing: "Preprocessing") -> Loss:
        def shifted(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if output.predictions is None:
                return output
            logits = upcast(output.predictions) - _threshold_logit(preprocessing)
            return output._replace(predictions=logits)

        return shifted

    def _metrics(self, preprocessing: "Preprocessing") -> list[NamedMetric]:
        return [
            *_metrics_by_class(len(preprocessing.classes), average="micro", multilabel=True),
            NamedMetric("hamming_score", lambda: metrics.HammingScore(sigmoid=True)),
        ]

    def baseline(
        self, training: NDArray[Any], targets: NDArray[Any], preprocessing: "Preprocessing"
    ) -> dict[str, float]:
        """It names as many labels as give the best F1 on the training rows."""
        order = np.argsort(-(shares := training.mean(0)), stable=True)
        count = (shares[order].cumsum() / (shares.sum() + np.arange(len(order)) + 1)).argmax() + 1
        found, actual = targets[:, order[:count]].sum(1).mean(), targets.sum(1).mean()
        scores = 2 * found / (count + actual), found / count, found / (actual or 1)
        return dict(zip(self.default_metrics, map(float, scores), strict=True))

    def d_output(self, preprocessing: "Preprocessing") -> int:
        return len(preprocessing.classes)

    def scale_targets(self, targets: Any, preprocessing: "Preprocessing") -> Any:
        return targets.astype(np.float32)

    def answers(self, outputs: NDArray[Any], preprocessing: "Preprocessing") -> Iterator[Any]:
        classes = preprocessing.classes
        for row in outputs:
            chosen = [classes[at] for at in np.flatnonzero(row > _threshold_logit(preprocessing))]
            yield {
                "prediction": chosen,
                "probabilities": _by_class(scipy.special.expit(row), classes),
            }


def _metrics_by_class(classes: int, **options: Any) -> list[NamedMetric]:
    return [
        NamedMetric("precision", lambda: metrics.Precision(classes, **options)),
        NamedMetric("recall", lambda: metrics.Recall(classes, **options)),
        NamedMetric(
            "f1", lambda x: metrics.FBeta(classes, float(x), **options), r"f(\d+(?:\.\d+)?)"
        ),
        NamedMetric("auroc", lambda: metrics.Auroc(classes, **options)),
        NamedMetric("auc_pr", lambda: metrics.AucPr(classes, **options)),
    ]


def _threshold_logit(preprocessing: "Preprocessing") -> float:
    return float(scipy.special.logit(preprocessing.threshold or 0.5))


def _by_class(probabilities: NDArray[Any], classes: Sequence[str]) -> dict[str, float]:
    rounded = (float(f"{each:.7g}") for each in probabilities)  # All that float32 logits give.
    return dict(zip(classes, rounded, strict=True))


class Regression(_Supervised):
    """The model learns standardized targets. Its metrics and answers are in the data's units."""

    name, default_metrics = "regression", ("mae", "rmse", "r2")
    baseline_name = "always the mean"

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

    def baseline(
        self, training: NDArray[Any], targets: NDArray[Any], preprocessing: "Preprocessing"
    ) -> dict[str, float]:
        seen, held = (
            preprocessing.in_target_units(self.scale_targets(x, preprocessing), np.float64)
            for x in (training, targets)
        )
        columns = (*preprocessing.target_shape[-1:], 1)[0]
        errors, held = (x.reshape(-1, columns) for x in (held - seen.mean(0), held))
        scores = {"mae": np.abs(errors).mean(), "rmse": np.sqrt(np.mean(errors**2))}
        if held.var(0).all():
            scores["r2"] = np.mean(1 - np.mean(errors**2, 0) / held.var(0))
        return {name: float(score) for name, score in scores.items()}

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
        if names := preprocessing.target_names:
            values = [dict(zip(names, row, strict=True)) for row in values]
        return ({"prediction": value} for value in values)


CLASSIFICATION, MULTILABEL, REGRESSION = Classification(), Multilabel(), Regression()
LANGUAGE_MODELLING, CUSTOM = LanguageModelling(), Task()
# A run's `preprocessing.json` stores these names.
TASKS = {
    task.name: task for task in (CLASSIFICATION, MULTILABEL, REGRESSION, LANGUAGE_MODELLING, CUSTOM)
}
