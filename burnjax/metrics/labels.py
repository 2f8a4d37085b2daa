"""What the classification metrics share: reading their inputs, and averaging over classes."""

import abc
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import scipy.special
from jax import Array, lax

from burnjax._utils.checks import check_choice, integer, scalar
from burnjax._utils.padding import without_padding
from burnjax.core.dtypes import describe, is_float, upcast
from burnjax.metrics.accumulator import SparseCounts
from burnjax.metrics.base import Metric

Average = Literal["macro", "micro", "weighted", "binary"]

_SPARSE_COST = 4  # Of adding to a cell by its index, against adding to each cell in turn.


class ClassificationMetric(Metric):
    higher_is_better: bool | None = True
    _multilabel_advice = "set multilabel=True"

    def __init__(
        self,
        classes: int | None,
        pad_token: int | None,
        multilabel: bool = False,
        threshold: float = 0.5,
    ) -> None:
        kind, fewest = type(self).__name__, 1 if multilabel else 2
        self.classes = None if classes is None else integer(self.name, "classes", classes, fewest)
        scalar(kind, "threshold", threshold, 0, 1)
        if threshold != 0.5 and not multilabel:
            raise ValueError(
                f"{kind} got threshold={threshold}, which needs multilabel=True. Of classes that "
                "exclude each other, the one with the highest logit is predicted."
            )
        if multilabel and pad_token in (0, 1):
            raise ValueError(
                f"{kind} got pad_token={pad_token} and multilabel=True, where 0 means no and 1 "
                "means yes. Mark an unknown label with another number, such as -1."
            )
        self.pad_token, self.multilabel, self.threshold = pad_token, multilabel, threshold

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
        return self._count(*self._read(predictions, targets, rows))

    @abc.abstractmethod
    def _count(self, logits: Array, labels: Array, counted: Array) -> Any: ...

    def _read(self, predictions: Array, targets: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Return `[n, classes]` logits, the labels, and whether each counts.

        The labels are `[n]` class numbers, or for multi-label targets `[n, classes]` bools.
        """
        check = self._check_multilabel if self.multilabel else self._check_multiclass
        logits = upcast(predictions).reshape(-1, check(predictions, targets))
        counted = without_padding(targets, lax.broadcast_in_dim(rows, targets.shape, (0,)))
        targets = upcast(targets) if self.multilabel else targets.astype(jnp.int32)
        if self.pad_token is not None:
            counted &= targets != self.pad_token
        if not self.multilabel:
            return logits, targets.ravel(), counted.ravel()
        counted &= ~jnp.isnan(targets)
        return logits, (targets > 0.5).reshape(logits.shape), counted.reshape(logits.shape)

    def _check_multiclass(self, predictions: Array, targets: Array) -> int:
        classes = predictions.shape[-1]
        if (
            predictions.shape[:-1] == targets.shape
            and not is_float(targets)
            and classes == (self.classes or max(classes, 2))
        ):
            return classes
        fix = "For a single logit, pass jnp.stack([0 * logit, logit], -1)."
        if predictions.shape == targets.shape:
            fix = (
                f"For a 0 or 1 to each logit, {self._multilabel_advice}. For one-hot targets, pass "
                "their argmax(-1)."
            )
        raise ValueError(
            f"{self._got(predictions, targets)}, but expected integer targets, and a logit for "
            f"each of {self.classes or 'two or more'} classes on a further, last dim. {fix}"
        )

    def _check_multilabel(self, predictions: Array, targets: Array) -> int:
        labels = predictions.shape[-1] if predictions.ndim > 1 else 1
        if predictions.shape == targets.shape and labels == (self.classes or labels):
            return labels
        raise ValueError(
            f"{self._got(predictions, targets)}, but expected both to be "
            f"[batch, ..., {self.classes or 'labels'}]: a score and a 0 or 1 for each label. "
            "Targets that are class numbers need jax.nn.one_hot, or a metric that is not "
            "multi-label."
        )

    def _got(self, predictions: Array, targets: Array) -> str:
        return (
            f"{type(self).__name__} got predictions of {describe(predictions)} and targets of "
            f"{describe(targets)}"
        )

    def _predicted_labels(self, logits: Array, labels: Array) -> Array:
        """Say yes or no to each label. A NaN is the wrong answer."""
        return jnp.where(jnp.isnan(logits), ~labels, logits > self._cutoff)

    @property
    def _cutoff(self) -> float:
        return float(scipy.special.logit(self.threshold))

    def _set_average(self, average: Average, pos_label: int) -> None:
        check_choice(self.name, "average", average, get_args(Average))
        if average == "binary" and self.multilabel:
            raise ValueError(
                f"{self.name} got average='binary' and multilabel=True. Use average='micro' to "
                "pool the labels, or 'macro' for their mean."
            )
        if average == "binary" and self.classes != 2:
            raise ValueError(
                f"{self.name} got average='binary', which needs 2 classes: {self.classes}."
            )
        if pos_label not in (0, 1):
            raise ValueError(f"{self.name} got pos_label={pos_label!r}, but expected 0 or 1.")
        self.average, self.pos_label = average, int(pos_label)


class Histogram(Metric):
    """Its sums are one array of counts, of which a batch may touch only a few."""

    @abc.abstractmethod
    def _cells(self, predictions: Array, targets: Array, rows: Array) -> SparseCounts: ...


def batch_sums(metric: Metric, predictions: Array, targets: Array, rows: Array) -> Any:
    """A batch's sums for `Totals.add`, at a cost that does not grow with a histogram's size."""
    metric = metric._running
    # A user's subclass may measure or merge in its own way.
    if isinstance(metric, Histogram) and type(metric).__module__.startswith("burnjax."):
        cells = metric._cells(predictions, targets, rows)
        if cells.counts.size * _SPARSE_COST < jax.eval_shape(metric.zeros).size:
            return cells
    return metric.measure(predictions, targets, rows)
