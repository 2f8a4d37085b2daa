"""Areas under the ROC and precision-recall curves. They count log-odds in bins."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.special import digamma

from burnjax._utils.logging import logger
from burnjax.metrics.accumulator import SparseCounts
from burnjax.metrics.labels import Average, Histogram

_MAX_BINS, _MIN_BINS, _TOTAL_BINS = 2**16, 2**11, 2**18
_MAX_BIN_EDGE = 9.0  # The arcsinh of four times a log-odds of 1,000.
_MAX_SILENT_ERROR = 0.01


class _AreaUnderCurve(Histogram):
    classes: int
    _exact: str  # The function of scikit-learn that needs no bins.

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
        self._curves = 1 if average == "micro" else self.classes
        self._bins = min(max(_TOTAL_BINS // self._curves, _MIN_BINS), _MAX_BINS)

    def zeros(self) -> Array:
        return jnp.zeros((self._curves, 2, self._bins), jnp.int32)

    def _cells(self, logits: Array, labels: Array, counted: Array) -> SparseCounts:
        classes = jnp.arange(self.classes)[None]
        if self.multilabel:
            is_positive, odds = labels, logits
        else:
            is_positive, odds = labels[:, None] == classes, _log_odds(logits)
            counted = counted[:, None]
        position = jnp.clip(jnp.arcsinh(4 * odds) / _MAX_BIN_EDGE, -1, 1)
        position = jnp.where(jnp.isnan(position), jnp.where(is_positive, -1, 1), position)
        bins = jnp.round((position + 1) / 2 * (self._bins - 1)).astype(jnp.int32)
        curves = classes % self._curves
        cells = jnp.broadcast_arrays(counted, curves, is_positive.astype(jnp.int32), bins)
        counts, *indices = (x.T for x in cells)  # Class by class, whose bins share the cache.
        return SparseCounts(counts, tuple(indices))

    def value(self, sums: Any) -> float:
        sums = np.asarray(sums)[[self.pos_label]] if self.average == "binary" else np.asarray(sums)
        curves = [x[:, x.any(0)].astype(float) for x in sums if self._is_defined(*x)]
        if not curves:
            return math.nan
        weights = [positive.sum() for _, positive in curves] if self.average == "weighted" else None
        area, error = np.average([self._area_and_error(*bins) for bins in curves], 0, weights)
        if error > _MAX_SILENT_ERROR:
            logger.warning(
                f"{type(self).__name__}'s bins cannot tell the scores apart for some positive and "
                f"negative rows. Unless those scores are equal, its {area:.3f} may be off by up "
                f"to {error:.3f}. The bins are finest at log-odds near 0, and end at ±1,000. For "
                f"the exact area, rank the predictions themselves, as scikit-learn's {self._exact} "
                "does."
            )
        return float(area)

    @abc.abstractmethod
    def _is_defined(self, negative: NDArray[Any], positive: NDArray[Any]) -> bool: ...

    @abc.abstractmethod
    def _area_and_error(
        self, negative: NDArray[Any], positive: NDArray[Any]
    ) -> tuple[float, float]:
        """Return one curve's area, and by how much the order within the bins could change it."""


class Auroc(_AreaUnderCurve):
    """The area under the ROC curve (ROC AUC): each class against the rest, and then their mean.

    It takes the inputs of `Accuracy`. Log-odds are counted in bins, within which they tie: 65,536
    for up to four classes, and down to 2,048 for many. It warns if those ties could hide an error
    above 0.01. The bins take 32 KiB a class or more, on the device and in each checkpoint. A class
    that lacks positive or negative rows is left out. Its name is `auroc`.

    Args:
        classes: The number of classes, or of labels.
        average: `"macro"` is the mean over the classes, `"weighted"` weights each by its number of
            targets, `"micro"` pools all into one curve, and `"binary"` scores one class of two.
        pad_token: Targets equal to this are left out.
        pos_label: The positive class, which `"binary"` scores.
        multilabel: Whether the targets have a 0 or 1 for each logit.
    """

    name, _exact = "auroc", "roc_auc_score"

    def _is_defined(self, negative: NDArray[Any], positive: NDArray[Any]) -> bool:
        return bool(negative.any() and positive.any())

    def _area_and_error(
        self, negative: NDArray[Any], positive: NDArray[Any]
    ) -> tuple[float, float]:
        # Pairs are counted before the one division, so that a perfect ranking gives exactly 1.
        pairs, ties = positive.sum() * negative.sum(), positive @ negative
        return (positive @ negative.cumsum() - ties / 2) / pairs, ties / 2 / pairs


class AucPr(_AreaUnderCurve):
    """The area under the precision-recall curve, as average precision (AP, AUPRC).

    A class's AP is the mean, over its positive rows, of the precision at that row's score. The
    macro average is the mean average precision (mAP). A class without positive rows is left out.
    Its inputs, arguments and bins are those of `Auroc`. Its name is `auc_pr`.

    >>> metric = metrics.AucPr(1, multilabel=True)
    >>> logits, targets = np.array([3.0, 2.0, 1.0, 0.0]), np.array([1, 0, 0, 1])
    >>> metric.value(metric.measure(logits, targets, rows=np.ones(4, bool)))
    0.75
    """

    name, _exact = "auc_pr", "average_precision_score"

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


def _log_odds(logits: Array) -> Array:
    """`log(p / (1 - p))`, without forming the `p` of the top class, which may round to 1."""
    is_top = jnp.arange(logits.shape[1])[None] == logits.argmax(1, keepdims=True)
    rest = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, logits), 1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(is_top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))
