"""Areas under the ROC and precision-recall curves.

They rank every row's score. Only a training step, whose state has a fixed size, counts in bins.
"""

import abc
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from numpy.typing import NDArray
from scipy.special import digamma

from burnjax._utils.logging import logger
from burnjax.metrics.accumulator import SparseCounts
from burnjax.metrics.base import Metric, RowMetric
from burnjax.metrics.labels import Average, ClassificationMetric, Histogram

_MAX_BINS, _MIN_BINS, _TOTAL_BINS = 2**16, 2**11, 2**18
_MAX_BIN_EDGE = 9.0  # The arcsinh of four times a log-odds of 1,000.
_MAX_SILENT_ERROR = 0.01
_BLOCK_SIZE = 2**20  # So many log-odds are computed at a time.


class Scores(NamedTuple):
    """Some rows' part in a ranking. Each array is `[rows, classes]`."""

    logits: Any
    is_positive: Any
    counts: Any  # 1, or 0 for padding and unknown labels.

    def on_host(self) -> "Scores":
        """Copy the rows that count."""
        is_counted = np.any(np.asarray(self.counts), 1)
        return Scores(*(np.asarray(x)[is_counted] for x in self))


class RankingMetric(ClassificationMetric, RowMetric):
    """It measures `Scores` instead of sums, and merges them by joining their rows."""

    classes: int

    def __init__(
        self,
        classes: int,
        *,
        average: Average = "macro",
        pad_token: int | None = None,
        pos_label: int = 1,
        multilabel: bool = False,
    ) -> None:
        super().__init__(classes, pad_token, multilabel)
        self._set_average(average, pos_label)

    @property
    def _running(self) -> Metric:
        return _Binned(self)

    def zeros(self) -> Scores:
        return Scores(*(np.zeros((0, self.classes), x) for x in (np.float32, bool, np.uint8)))

    def _count(self, logits: Array, labels: Array, counted: Array) -> Scores:
        if not self.multilabel:
            labels, counted = labels[:, None] == jnp.arange(self.classes)[None], counted[:, None]
        return Scores(logits, labels, jnp.broadcast_to(counted, logits.shape).astype(jnp.uint8))

    def value(self, sums: Any) -> float:
        logits, is_positive, counts = map(np.asarray, sums)
        if counts.max(initial=0) > 1:
            raise ValueError(
                f"{type(self).__name__} got the sum of several results of measure, but those hold "
                "each row's scores. Combine them with its merge instead."
            )
        blocks = np.array_split(logits, logits.size // _BLOCK_SIZE + 1)
        with np.errstate(all="ignore"):
            scores = np.concatenate([self._scores(np, x.astype(np.float64)) for x in blocks])
        np.copyto(scores, np.where(is_positive, -np.inf, np.inf), where=np.isnan(scores))
        columns = [
            [x.ravel()] if self.average == "micro" else x.T for x in (scores, is_positive, counts)
        ]
        return self._mean_area(map(_tied_counts, *columns))[0]

    def _scores(self, xp: Any, logits: Any) -> Any:
        return logits if self.multilabel else _log_odds(xp, logits)

    def _mean_area(self, curves: Iterable[NDArray[Any]]) -> tuple[float, float]:
        """A curve counts the negative and the positive rows at each score, from the lowest up."""
        chosen = [[*curves][self.pos_label]] if self.average == "binary" else curves
        defined = [x[:, x.any(0)].astype(float) for x in chosen if self._is_defined(*x)]
        if not defined:
            return math.nan, 0.0
        weights = (
            [positive.sum() for _, positive in defined] if self.average == "weighted" else None
        )
        area, error = np.average([self._area_and_error(*curve) for curve in defined], 0, weights)
        return float(area), float(error)

    @abc.abstractmethod
    def _is_defined(self, negative: NDArray[Any], positive: NDArray[Any]) -> bool: ...

    @abc.abstractmethod
    def _area_and_error(
        self, negative: NDArray[Any], positive: NDArray[Any]
    ) -> tuple[float, float]:
        """Return one curve's area, and by how much an order among the tied rows could change it."""


class _Binned(Histogram):
    """A ranking metric's running figure in training. Checkpoints store its bins."""

    def __init__(self, exact: RankingMetric) -> None:
        self.name, self._exact = exact.name, exact
        self._curves = 1 if exact.average == "micro" else exact.classes
        self._bins = min(max(_TOTAL_BINS // self._curves, _MIN_BINS), _MAX_BINS)

    def zeros(self) -> Array:
        return jnp.zeros((self._curves, 2, self._bins), jnp.int32)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        return self._cells(predictions, targets, rows).added_to(self.zeros())

    def _cells(self, predictions: Array, targets: Array, rows: Array) -> SparseCounts:
        logits, is_positive, counted = self._exact.measure(predictions, targets, rows)
        position = jnp.clip(
            jnp.arcsinh(4 * self._exact._scores(jnp, logits)) / _MAX_BIN_EDGE, -1, 1
        )
        position = jnp.where(jnp.isnan(position), jnp.where(is_positive, -1, 1), position)
        bins = jnp.round((position + 1) / 2 * (self._bins - 1)).astype(jnp.int32)
        curves = jnp.arange(self._exact.classes)[None] % self._curves
        cells = jnp.broadcast_arrays(counted, curves, is_positive.astype(jnp.int32), bins)
        counts, *indices = (x.T for x in cells)  # Class by class, whose bins share the cache.
        return SparseCounts(counts, tuple(indices))

    def value(self, sums: Any) -> float:
        area, error = self._exact._mean_area(sums)
        if error > _MAX_SILENT_ERROR:
            logger.warning(
                f"The training {self.name} of {area:.3f} may be off by up to {error:.3f}, since "
                "its bins cannot tell the scores apart for some positive and negative rows. "
                "Validation and test scores are exact."
            )
        return area


class Auroc(RankingMetric):
    """The area under the ROC curve (ROC AUC): each class against the rest, and then their mean.

    It takes the inputs of `Accuracy`. The area is exact, except as the running figure of a training
    epoch, which counts log-odds in bins. So `measure` returns each row's scores, and `merge` joins
    them. A class that lacks positive or negative rows is left out. Its name is `auroc`.

    Args:
        classes: The number of classes, or of labels.
        average: `"macro"` is the mean over the classes, `"weighted"` weights each by its number of
            targets, `"micro"` pools all into one curve, and `"binary"` scores one class of two.
        pad_token: Targets equal to this are left out.
        pos_label: The positive class, which `"binary"` scores.
        multilabel: Whether the targets have a 0 or 1 for each logit.
    """

    name = "auroc"

    def _is_defined(self, negative: NDArray[Any], positive: NDArray[Any]) -> bool:
        return bool(negative.any() and positive.any())

    def _area_and_error(
        self, negative: NDArray[Any], positive: NDArray[Any]
    ) -> tuple[float, float]:
        # Pairs are counted before the one division, so that a perfect ranking gives exactly 1.
        pairs, ties = positive.sum() * negative.sum(), positive @ negative
        return (positive @ negative.cumsum() - ties / 2) / pairs, ties / 2 / pairs


class AucPr(RankingMetric):
    """The area under the precision-recall curve, as average precision (AP, AUPRC).

    A class's AP is the mean, over its positive rows, of the precision at that row's score. The
    macro average is the mean average precision (mAP). A class without positive rows is left out.
    Its inputs and arguments are those of `Auroc`. Its name is `auc_pr`.

    >>> metric = metrics.AucPr(1, multilabel=True)
    >>> logits, targets = np.array([3.0, 2.0, 1.0, 0.0]), np.array([1, 0, 0, 1])
    >>> metric.value(metric.measure(logits, targets, rows=np.ones(4, bool)))
    0.75
    """

    name = "auc_pr"

    def _is_defined(self, negative: NDArray[Any], positive: NDArray[Any]) -> bool:
        return bool(positive.any())

    def _area_and_error(
        self, negative: NDArray[Any], positive: NDArray[Any]
    ) -> tuple[float, float]:
        negative, positive = negative[::-1], positive[::-1]  # From the highest score down.
        fp, tp = negative.cumsum(), positive.cumsum()
        area = positive @ (tp / (tp + fp))
        # At best a bin's positives precede its negatives. At worst they follow them one by one,
        # and their precisions 1 - fp / rank add up to a harmonic sum.
        best = positive @ (tp / np.maximum(tp + fp - negative, 1))
        worst = tp[-1] - fp @ (digamma(tp + fp + 1) - digamma(tp + fp - positive + 1))
        return area / tp[-1], max(best - area, area - worst) / tp[-1]


def _tied_counts(
    scores: NDArray[Any], is_positive: NDArray[Any], counts: NDArray[Any]
) -> NDArray[Any]:
    """Count the negative and the positive rows at each positive's score, and between those."""
    kinds = [np.sort(scores[(counts > 0) & (is_positive == kind)]) for kind in (False, True)]
    thresholds = np.unique(kinds[1])

    def at_each(ranked: NDArray[Any]) -> NDArray[Any]:
        ends = ranked.searchsorted(thresholds, "left"), ranked.searchsorted(thresholds, "right")
        return np.diff(np.stack(ends, 1).ravel(), prepend=0, append=len(ranked))

    return np.stack([at_each(ranked) for ranked in kinds])


def _log_odds(xp: Any, logits: Any) -> Any:
    """`log(p / (1 - p))`, without forming the `p` of the top class, which may round to 1."""
    logsumexp = scipy.special.logsumexp if xp is np else jax.nn.logsumexp
    is_top = xp.arange(logits.shape[1])[None] == logits.argmax(1, keepdims=True)
    others = xp.where(is_top, -xp.inf, logits - logits.max(1, keepdims=True))
    rest = logsumexp(others, 1, keepdims=True)
    return xp.where(is_top, -rest, others - xp.log1p(xp.exp(rest) - xp.exp(others)))
