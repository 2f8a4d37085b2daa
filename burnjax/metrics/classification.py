"""Classification metrics.

Each takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. A target equal to
`pad_token` is left out. A row of logits with a NaN is a wrong prediction.
"""

import abc
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import check_choice, integer, scalar
from burnjax._utils.logging import logger
from burnjax.core.dtypes import describe, is_float, upcast
from burnjax.metrics.accumulator import SparseCounts
from burnjax.metrics.base import Metric

Average = Literal["macro", "micro", "weighted", "binary"]

_MAX_BINS, _MIN_BINS, _TOTAL_BINS = 2**16, 2**11, 2**18
_MAX_BIN_EDGE = 9.0  # The arcsinh of four times a log-odds of 1,000.
_MAX_SILENT_ERROR = 0.01
_SPARSE_COST = 4  # Of adding to a cell by its index, against adding to each cell in turn.


class _ClassificationMetric(Metric):
    higher_is_better: bool | None = True

    def __init__(self, classes: int | None, pad_token: int | None) -> None:
        self.classes = (
            None if classes is None else integer(self.name, "classes", classes, minimum=2)
        )
        self.pad_token = pad_token

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
        return self._count(*self._by_target(predictions, targets, rows))

    def _by_target(
        self, predictions: Array, targets: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Return each target's logits and label, and whether it counts."""
        classes = predictions.shape[-1]
        if (
            predictions.shape[:-1] != targets.shape
            or is_float(targets)
            or classes != (self.classes or max(classes, 2))
        ):
            raise ValueError(
                f"{type(self).__name__} got predictions of {describe(predictions)} and targets of "
                f"{describe(targets)}, but expected integer targets, and a logit for each of "
                f"{self.classes or 'two or more'} classes on a further, last dim. For a single "
                "logit, pass jnp.stack([0 * logit, logit], -1)."
            )
        labels = targets.astype(jnp.int32).ravel()
        counted = lax.broadcast_in_dim(rows, targets.shape, (0,)).ravel()
        if self.pad_token is not None:
            counted &= labels != self.pad_token
        return upcast(predictions).reshape(-1, classes), labels, counted

    @abc.abstractmethod
    def _count(self, logits: Array, labels: Array, counted: Array) -> Any: ...


def _predicted_classes(logits: Array) -> Array:
    """argmax takes a NaN for the top score, so such a row gets a class past the last."""
    return jnp.where(jnp.isnan(logits).any(1), logits.shape[1], logits.argmax(1))


class _Histogram(_ClassificationMetric):
    """Its sums are one array of counts, of which a batch may touch only a few."""

    @abc.abstractmethod
    def _cells(self, logits: Array, labels: Array, counted: Array) -> SparseCounts: ...

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        return self._cells(logits, labels, counted).added_to(self.zeros())


def batch_sums(metric: Metric, predictions: Array, targets: Array, rows: Array) -> Any:
    """`metric.measure` for `Totals.add`, at a cost that does not grow with a histogram's size."""
    if isinstance(metric, _Histogram) and type(metric) in (Auroc, ConfusionMatrix):
        cells = metric._cells(*metric._by_target(predictions, targets, rows))
        if cells.counts.size * _SPARSE_COST < jax.eval_shape(metric.zeros).size:
            return cells
    return metric.measure(predictions, targets, rows)


class TopKAccuracy(_ClassificationMetric):
    """The fraction of targets that are among the `k` classes with the highest logits.

    It takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. Of equal logits, the
    first ranks higher. Its name is `top_5_accuracy`, for a `k` of 5.

    Args:
        k: How many of the highest logits count as correct.
        pad_token: Targets equal to this are left out.
    """

    def __init__(self, k: int = 5, *, pad_token: int | None = None) -> None:
        self.k = integer("TopKAccuracy", "k", k, minimum=1)
        self.name = "accuracy" if k == 1 else f"top_{k}_accuracy"
        super().__init__(None, pad_token)

    def zeros(self) -> Array:
        return jnp.zeros(2, jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        target_logit = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")
        is_earlier = jnp.arange(logits.shape[1])[None] < labels[:, None]
        rank = ((logits > target_logit) | ((logits == target_logit) & is_earlier)).sum(1)
        is_valid = (labels >= 0) & (labels < logits.shape[1]) & ~jnp.isnan(logits).any(1)
        return jnp.stack([((rank < self.k) & is_valid & counted).sum(), counted.sum()])

    def value(self, sums: Any) -> float:
        correct, counted = map(int, sums)
        return correct / counted if counted else math.nan


class Accuracy(TopKAccuracy):
    """The fraction of targets whose class has the highest logit. Its name is `accuracy`.

    It takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. A row of logits with
    a NaN is a wrong prediction.

    Args:
        pad_token: Targets equal to this are left out.

    >>> metric, logits = metrics.Accuracy(), np.array([[2.0, 1.0], [3.0, 0.0]])
    >>> metric.value(metric.measure(logits, np.array([0, 1]), rows=np.array([True, True])))
    0.5
    """

    def __init__(self, pad_token: int | None = None) -> None:
        super().__init__(1, pad_token=pad_token)


class _PerClass(_ClassificationMetric):
    classes: int

    def __init__(
        self,
        classes: int,
        *,
        average: Average = "macro",
        pad_token: int | None = None,
        pos_label: int = 1,
    ) -> None:
        super().__init__(classes, pad_token)
        check_choice(self.name, "average", average, get_args(Average))
        if average == "binary" and classes != 2:
            raise ValueError(f"{self.name} got average='binary', which needs 2 classes: {classes}.")
        if pos_label not in (0, 1):
            raise ValueError(f"{self.name} got pos_label={pos_label!r}, but expected 0 or 1.")
        self.average, self.pos_label = average, int(pos_label)

    def zeros(self) -> Array:
        return jnp.zeros((3, self.classes), jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        predicted, zeros = _predicted_classes(logits), jnp.zeros(self.classes, jnp.int32)
        pairs = (counted & (predicted == labels), labels), (counted, predicted), (counted, labels)
        return jnp.stack([SparseCounts(count, (at,)).added_to(zeros) for count, at in pairs])

    def value(self, sums: Any) -> float:
        # Padding is never a target, so its scores could only be 0.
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
        return float(np.average(scores, weights=actual if self.average == "weighted" else None))

    @abc.abstractmethod
    def _denominator(self, predicted: Any, actual: Any) -> Any:
        """What a class's true positives are divided by."""


class Precision(_PerClass):
    """The fraction of a class's predictions that are correct: `TP / (TP + FP)`.

    It takes the inputs of `Accuracy`. A class that is never predicted scores 0. Its name is
    `precision`.

    Args:
        classes: The number of classes.
        average: `"macro"` is the mean over the classes that are a target or a prediction,
            `"weighted"` weights each by its number of targets, `"micro"` pools the counts of all
            classes, and `"binary"` scores one class of two.
        pad_token: Targets equal to this are left out, and so is its class from the macro mean.
        pos_label: The positive class, which `"binary"` scores.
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
    ) -> None:
        scalar("FBeta", "beta", beta, 0)
        self.name, self.beta = f"f{beta:g}", beta
        super().__init__(classes, average=average, pad_token=pad_token, pos_label=pos_label)

    def _denominator(self, predicted: Any, actual: Any) -> Any:
        return (predicted + self.beta**2 * actual) / (1 + self.beta**2)


class ConfusionMatrix(_Histogram):
    """`[classes, classes]` counts, with a row for each target and a column for each prediction.

    It takes the inputs of `Accuracy`. Its name is `confusion_matrix`.

    Args:
        classes: The number of classes.
        pad_token: Targets equal to this are left out.
    """

    name, higher_is_better = "confusion_matrix", None
    classes: int

    def __init__(self, classes: int, *, pad_token: int | None = None) -> None:
        super().__init__(classes, pad_token)

    def zeros(self) -> Array:
        return jnp.zeros((self.classes, self.classes), jnp.int32)

    def _cells(self, logits: Array, labels: Array, counted: Array) -> SparseCounts:
        return SparseCounts(counted, (labels, _predicted_classes(logits)))

    def value(self, sums: Any) -> Any:
        return sums


class Auroc(_Histogram):
    """The area under the ROC curve (ROC AUC): each class against the rest, and then their mean.

    It takes the inputs of `Accuracy`. Log-odds are counted in bins, within which they tie: 65,536
    for up to four classes, and down to 2,048 for many. It warns if those ties could hide an error
    above 0.01. The bins take 32 KiB a class or more, on the device and in each checkpoint. A class
    that lacks positive or negative rows is left out. Its name is `auroc`.

    Args:
        classes: The number of classes.
        pad_token: Targets equal to this are left out.
    """

    name = "auroc"
    classes: int

    def __init__(self, classes: int, *, pad_token: int | None = None) -> None:
        super().__init__(classes, pad_token)
        self._bins = min(max(_TOTAL_BINS // classes, _MIN_BINS), _MAX_BINS)

    def zeros(self) -> Array:
        return jnp.zeros((self.classes, 2, self._bins), jnp.int32)

    def _cells(self, logits: Array, labels: Array, counted: Array) -> SparseCounts:
        classes = jnp.arange(self.classes)[None]
        is_positive, odds = labels[:, None] == classes, _log_odds(logits)
        position = jnp.clip(jnp.arcsinh(4 * odds) / _MAX_BIN_EDGE, -1, 1)
        position = jnp.where(jnp.isnan(position), jnp.where(is_positive, -1, 1), position)
        bins = jnp.round((position + 1) / 2 * (self._bins - 1)).astype(jnp.int32)
        cells = jnp.broadcast_arrays(counted[:, None], classes, is_positive.astype(jnp.int32), bins)
        counts, *indices = (x.T for x in cells)  # Class by class, whose bins share the cache.
        return SparseCounts(counts, tuple(indices))

    def value(self, sums: Any) -> float:
        by_class = [_area_and_ties(*bins) for bins in np.asarray(sums) if bins.any(1).all()]
        if not by_class:
            return math.nan
        area, ties = np.mean(by_class, 0)
        if ties / 2 > _MAX_SILENT_ERROR:
            logger.warning(
                f"Auroc's bins cannot tell the scores apart in {ties:.0%} of the pairs of a "
                f"positive and a negative row. Unless those scores are equal, its {area:.3f} may "
                f"be off by up to {ties / 2:.3f}. The bins are finest at log-odds near 0, and end "
                "at ±1,000. For the exact area, rank the predictions themselves, as "
                "scikit-learn's roc_auc_score does."
            )
        return float(area)


def _area_and_ties(*counts: Any) -> tuple[float, float]:
    """Return one class's area, and the share of its pairs that fell into one bin."""
    negative, positive = (each / each.sum() for each in counts)
    ties = positive @ negative
    return positive @ negative.cumsum() - ties / 2, ties


def _log_odds(logits: Array) -> Array:
    """`log(p / (1 - p))`, without forming the `p` of the top class, which may round to 1."""
    is_top = jnp.arange(logits.shape[1])[None] == logits.argmax(1, keepdims=True)
    rest = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, logits), 1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(is_top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))
