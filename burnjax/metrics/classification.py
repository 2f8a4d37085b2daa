"""Classification metrics.

Each takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets, or with
`multilabel=True` a 0 or 1 for each logit. A target equal to `pad_token` is left out. A NaN among
the logits is a wrong prediction.
"""

import abc
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import integer, scalar
from burnjax.metrics.accumulator import SparseCounts
from burnjax.metrics.base import Ratio
from burnjax.metrics.labels import Average, ClassificationMetric, Histogram


def _predicted_classes(logits: Array) -> Array:
    """argmax takes a NaN for the top score, so such a row gets a class past the last."""
    return jnp.where(jnp.isnan(logits).any(1), logits.shape[1], logits.argmax(1))


class _FractionCorrect(ClassificationMetric, Ratio):
    _dtype = jnp.int32


class TopKAccuracy(_FractionCorrect):
    """The fraction of targets that are among the `k` classes with the highest logits.

    It takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. Of equal logits, the
    first ranks higher. Its name is `top_5_accuracy`, for a `k` of 5.

    Args:
        k: How many of the highest logits count as correct.
        pad_token: Targets equal to this are left out.
    """

    _multilabel_advice = "use Accuracy(multilabel=True) or HammingScore"

    def __init__(self, k: int = 5, *, pad_token: int | None = None) -> None:
        self.k = integer("TopKAccuracy", "k", k, minimum=1)
        self.name = "accuracy" if k == 1 else f"top_{k}_accuracy"
        super().__init__(None, pad_token)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        target_logit = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")
        is_earlier = jnp.arange(logits.shape[1])[None] < labels[:, None]
        rank = ((logits > target_logit) | ((logits == target_logit) & is_earlier)).sum(1)
        is_valid = (labels >= 0) & (labels < logits.shape[1]) & ~jnp.isnan(logits).any(1)
        return jnp.stack([((rank < self.k) & is_valid & counted).sum(), counted.sum()])


class Accuracy(TopKAccuracy):
    """The fraction of targets whose class has the highest logit. Its name is `accuracy`.

    It takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. A row of logits with
    a NaN is a wrong prediction.

    Args:
        pad_token: Targets equal to this are left out.
        multilabel: Whether the targets have a 0 or 1 for each logit. A row is then correct if all
            its labels are: subset accuracy, or exact match. `HammingScore` counts each label.
        threshold: The probability, `sigmoid(logit)`, above which a label is predicted.

    >>> metric, logits = metrics.Accuracy(), np.array([[2.0, 1.0], [3.0, 0.0]])
    >>> metric.value(metric.measure(logits, np.array([0, 1]), rows=np.array([True, True])))
    0.5
    """

    def __init__(
        self, pad_token: int | None = None, *, multilabel: bool = False, threshold: float = 0.5
    ) -> None:
        self.k, self.name = 1, "accuracy"
        ClassificationMetric.__init__(self, None, pad_token, multilabel, threshold)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        if not self.multilabel:
            return super()._count(logits, labels, counted)
        is_wrong = counted & (self._predicted_labels(logits, labels) != labels)
        return jnp.stack([(counted.any(1) & ~is_wrong.any(1)).sum(), counted.any(1).sum()])


class HammingScore(_FractionCorrect):
    """The fraction of all labels that are predicted correctly: 1 minus the Hamming loss.

    It is also called label-based or multi-label accuracy. It takes `[batch, ..., labels]` logits,
    and a 0 or 1 for each. Its name is `hamming_score`.

    Args:
        threshold: The probability above which a label is predicted.
        sigmoid: Whether the predictions are logits. Pass `False` for probabilities.
        pad_token: Targets equal to this are left out.

    >>> metric, logits = metrics.HammingScore(), np.array([[0.2, -1.0, 3.0, 1.0]])
    >>> metric.value(metric.measure(logits, np.array([[1, 0, 1, 0]]), rows=np.array([True])))
    0.75
    """

    name = "hamming_score"

    def __init__(
        self, threshold: float = 0.5, sigmoid: bool = True, *, pad_token: int | None = None
    ) -> None:
        super().__init__(None, pad_token, True, threshold)
        self.sigmoid = sigmoid

    @property
    def _cutoff(self) -> float:
        return super()._cutoff if self.sigmoid else self.threshold

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        is_correct = self._predicted_labels(logits, labels) == labels
        return jnp.stack([(is_correct & counted).sum(), counted.sum()])


class _ClassCounts(ClassificationMetric):
    classes: int
    top_k: int

    def zeros(self) -> Array:
        return jnp.zeros((3, self.classes), jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        """For each class: its true positives, its predictions and its targets."""
        if self.multilabel:
            predicted = self._predicted_labels(logits, labels)
            return (jnp.stack([predicted & labels, predicted, labels]) & counted[None]).sum(1)
        predicted = _predicted_classes(logits)[:, None]
        if self.top_k > 1:  # Rows with a NaN keep their class past the last.
            best = lax.top_k(logits, self.top_k)[1]
            predicted = jnp.where(predicted < self.classes, best, predicted)
        is_found = counted & (predicted == labels[:, None]).any(1)
        is_predicted = jnp.broadcast_to(counted[:, None], predicted.shape)
        pairs = (is_found, labels), (is_predicted, predicted), (counted, labels)
        zeros = jnp.zeros(self.classes, jnp.int32)
        return jnp.stack([SparseCounts(count, (at,)).added_to(zeros) for count, at in pairs])


class _PerClass(_ClassCounts):
    def __init__(
        self,
        classes: int,
        *,
        average: Average = "macro",
        pad_token: int | None = None,
        pos_label: int = 1,
        multilabel: bool = False,
        threshold: float = 0.5,
        top_k: int = 1,
    ) -> None:
        super().__init__(classes, pad_token, multilabel, threshold)
        self._set_average(average, pos_label)
        self.top_k = integer(self.name, "top_k", top_k, minimum=1)
        if multilabel and top_k > 1:
            raise ValueError(f"{self.name} got top_k and multilabel=True. Set a threshold instead.")
        if top_k > classes:
            raise ValueError(f"{self.name} got top_k={top_k}, but expected at most {classes}.")

    def value(self, sums: Any) -> float:
        is_scored = np.full(self.classes, sums.any())
        if not self.multilabel:  # Padding is never a target, so its scores could only be 0.
            is_scored = sums.any(0) & (np.arange(self.classes) != self.pad_token)
        if not is_scored.any():
            return math.nan
        if self.average == "micro":
            sums = sums.sum(1, keepdims=True)
        else:
            sums = sums[:, [self.pos_label]] if self.average == "binary" else sums[:, is_scored]
        correct, predicted, actual = sums
        denominator = self._denominator(predicted, actual)
        scores = correct / np.where(denominator == 0, 1, denominator)
        is_weighted = self.average == "weighted" and actual.any()
        return float(np.average(scores, weights=actual if is_weighted else None))

    @abc.abstractmethod
    def _denominator(self, predicted: Any, actual: Any) -> Any:
        """What a class's true positives are divided by."""


class Precision(_PerClass):
    """The fraction of a class's predictions that are correct: `TP / (TP + FP)`.

    It takes the inputs of `Accuracy`. A class that is never predicted scores 0. Its name is
    `precision`.

    Args:
        classes: The number of classes, or of labels.
        average: `"macro"` is the mean over the classes that are a target or a prediction, or over
            all labels. `"weighted"` weights each by its number of targets, `"micro"` pools the
            counts of all, and `"binary"` scores one class of two.
        pad_token: Targets equal to this are left out, and so is its class from the macro mean.
        pos_label: The positive class, which `"binary"` scores.
        multilabel: Whether the targets have a 0 or 1 for each logit.
        threshold: The probability, `sigmoid(logit)`, above which a label is predicted.
        top_k: How many of a row's classes, those with the highest logits, count as predicted.
    """

    name = "precision"

    def _denominator(self, predicted: Any, actual: Any) -> Any:
        return predicted


class Recall(_PerClass):
    """The fraction of a class's targets that are found: `TP / (TP + FN)`, or sensitivity.

    Its inputs and arguments are those of `Precision`. Its name is `recall`.
    """

    name = "recall"

    def _denominator(self, predicted: Any, actual: Any) -> Any:
        return actual


class FBeta(_PerClass):
    """The F-score: `(1 + beta²) * precision * recall / (beta² * precision + recall)`.

    The default is the F1 score, whose name is `f1`. Its inputs and other arguments are those of
    `Precision`.

    Args:
        beta: Above 1, recall matters more than precision.

    >>> metric, logits = metrics.FBeta(2, average="micro"), np.array([[2.0, 1.0], [3.0, 0.0]])
    >>> sums = metric.measure(logits, np.array([0, 1]), rows=np.array([True, True]))
    >>> metric.name, metric.value(np.asarray(sums))
    ('f1', 0.5)
    """

    def __init__(
        self,
        classes: int,
        beta: float = 1.0,
        *,
        average: Average = "macro",
        pad_token: int | None = None,
        pos_label: int = 1,
        multilabel: bool = False,
        threshold: float = 0.5,
        top_k: int = 1,
    ) -> None:
        scalar("FBeta", "beta", beta, 0)
        self.name, self.beta = f"f{beta:g}", beta
        super().__init__(
            classes,
            average=average,
            pad_token=pad_token,
            pos_label=pos_label,
            multilabel=multilabel,
            threshold=threshold,
            top_k=top_k,
        )

    def _denominator(self, predicted: Any, actual: Any) -> Any:
        return (predicted + self.beta**2 * actual) / (1 + self.beta**2)


class MatthewsCorrelation(_ClassCounts):
    """The Matthews correlation coefficient (MCC) of predictions and targets, from -1 to 1.

    It takes the inputs of `Accuracy`, and has scikit-learn's form for several classes. It is 0 if
    all predictions, or all targets, are of one class. Its name is `matthews_correlation`.

    Args:
        classes: The number of classes.
        pad_token: Targets equal to this are left out.

    >>> metric, logits = metrics.MatthewsCorrelation(2), np.eye(2)[[0, 1, 1]]
    >>> sums = metric.measure(logits, np.array([0, 1, 0]), rows=np.ones(3, bool))
    >>> metric.value(np.asarray(sums))
    0.5
    """

    name, top_k = "matthews_correlation", 1
    _multilabel_advice = "use FBeta(multilabel=True)"

    def __init__(self, classes: int, *, pad_token: int | None = None) -> None:
        super().__init__(classes, pad_token)

    def value(self, sums: Any) -> float:
        correct, predicted, actual = np.asarray(sums, float)
        if not (rows := actual.sum()):
            return math.nan
        variances = (rows**2 - predicted @ predicted) * (rows**2 - actual @ actual)
        covariance = correct.sum() * rows - predicted @ actual
        return float(covariance / math.sqrt(variances)) if variances else 0.0


class ConfusionMatrix(ClassificationMetric, Histogram):
    """`[classes, classes]` counts, with a row for each target and a column for each prediction.

    It takes the inputs of `Accuracy`. Its name is `confusion_matrix`.

    Args:
        classes: The number of classes, or of labels.
        pad_token: Targets equal to this are left out.
        multilabel: Whether the targets have a 0 or 1 for each logit. Each label then has a matrix
            `[[TN, FP], [FN, TP]]`.
        threshold: The probability, `sigmoid(logit)`, above which a label is predicted.
    """

    name, higher_is_better = "confusion_matrix", None
    classes: int

    def __init__(
        self,
        classes: int,
        *,
        pad_token: int | None = None,
        multilabel: bool = False,
        threshold: float = 0.5,
    ) -> None:
        super().__init__(classes, pad_token, multilabel, threshold)

    def zeros(self) -> Array:
        shape = (self.classes, 2, 2) if self.multilabel else (self.classes, self.classes)
        return jnp.zeros(shape, jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        return self._pairs(logits, labels, counted).added_to(self.zeros())

    def _cells(self, predictions: Array, targets: Array, rows: Array) -> SparseCounts:
        return self._pairs(*self._read(predictions, targets, rows))

    def _pairs(self, logits: Array, labels: Array, counted: Array) -> SparseCounts:
        if not self.multilabel:
            return SparseCounts(counted, (labels, _predicted_classes(logits)))
        matrices = lax.broadcasted_iota(jnp.int32, labels.shape, 1)
        indices = matrices, labels, self._predicted_labels(logits, labels)
        return SparseCounts(counted, tuple(x.astype(jnp.int32) for x in indices))

    def value(self, sums: Any) -> Any:
        return sums
