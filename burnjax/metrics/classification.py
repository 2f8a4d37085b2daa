"""Metrics for classifiers.

Each takes `[batch, ..., classes]` logits and `[batch, ...]` integer targets. A target equal to
`pad_token` counts nowhere. A row of logits with a NaN is a wrong answer.
"""

import abc
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import check_choice, integer, scalar
from burnjax.core.dtypes import describe, is_float, upcast
from burnjax.metrics.base import Metric

Average = Literal["macro", "micro", "weighted", "binary"]

_MAX_BINS, _MIN_BINS, _BINS_OF_ALL_CLASSES = 2**16, 2**11, 2**18
_WIDEST_BIN_EDGE = 9.0  # The arcsinh of four times a log-odds of 1,000.


class _OfClasses(Metric):
    higher_is_better: bool | None = True

    def __init__(self, classes: int | None, pad_token: int | None) -> None:
        self.classes = (
            None if classes is None else integer(self.name, "classes", classes, minimum=2)
        )
        self.pad_token = pad_token

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Any:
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
        return self._count(upcast(predictions).reshape(-1, classes), labels, counted)

    @abc.abstractmethod
    def _count(self, logits: Array, labels: Array, counted: Array) -> Any: ...


def _answers(logits: Array) -> Array:
    """argmax takes a NaN for the top score, so such a row gets a class past the last."""
    return jnp.where(jnp.isnan(logits).any(1), logits.shape[1], logits.argmax(1))


def _tally(shape: tuple[int, ...], counted: Array, *indices: Array) -> Array:
    cells = jnp.zeros(shape, jnp.int32).at[indices]
    return cells.add(counted.astype(jnp.int32), mode="drop", wrap_negative_indices=False)


class TopKAccuracy(_OfClasses):
    """The share of `[batch, ...]` targets among the `k` top of `[batch, ..., classes]` logits.

    Of equal logits, the first ranks higher.
    """

    def __init__(self, k: int = 5, *, pad_token: int | None = None) -> None:
        self.k = integer("TopKAccuracy", "k", k, minimum=1)
        self.name = "accuracy" if k == 1 else f"top_{k}_accuracy"
        super().__init__(None, pad_token)

    def zeros(self) -> Array:
        return jnp.zeros(2, jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        own = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")
        is_earlier = jnp.arange(logits.shape[1])[None] < labels[:, None]
        rank = ((logits > own) | ((logits == own) & is_earlier)).sum(1)
        is_sound = (labels >= 0) & (labels < logits.shape[1]) & ~jnp.isnan(logits).any(1)
        return jnp.stack([((rank < self.k) & is_sound & counted).sum(), counted.sum()])

    def value(self, sums: Any) -> float:
        correct, counted = map(int, sums)
        return correct / counted if counted else math.nan


class Accuracy(TopKAccuracy):
    """The share of `[batch, ...]` targets that get the top of their `[batch, ..., classes]` scores.

    Targets equal to `pad_token` count nowhere.
    """

    def __init__(self, pad_token: int | None = None) -> None:
        super().__init__(1, pad_token=pad_token)


class _PerClass(_OfClasses):
    classes: int

    def __init__(
        self, classes: int, *, average: Average = "macro", pad_token: int | None = None
    ) -> None:
        super().__init__(classes, pad_token)
        check_choice(self.name, "average", average, get_args(Average))
        if average == "binary" and classes != 2:
            raise ValueError(f"{self.name} got average='binary', which needs 2 classes: {classes}.")
        self.average = average

    def zeros(self) -> Array:
        return jnp.zeros((3, self.classes), jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        answers, shape = _answers(logits), (self.classes,)
        pairs = (counted & (answers == labels), labels), (counted, answers), (counted, labels)
        return jnp.stack([_tally(shape, *pair) for pair in pairs])

    def value(self, sums: Any) -> float:
        if not sums.any():
            return math.nan
        if self.average in ("micro", "binary"):
            sums = sums.sum(1, keepdims=True) if self.average == "micro" else sums[:, 1:]
        correct, answered, actual = sums[:, sums.any(0) | (self.average == "binary")]
        whole = self._whole(answered, actual)
        shares = correct / np.where(whole == 0, 1, whole)
        return float(np.average(shares, weights=actual if self.average == "weighted" else None))

    @abc.abstractmethod
    def _whole(self, answered: Any, actual: Any) -> Any:
        """What a class's count of correct answers is divided by."""


class Precision(_PerClass):
    """The share of a class's answers that are correct, or 0 if it has none.

    `average` is `"macro"` (over the classes that occur), `"weighted"` (by each one's targets),
    `"micro"` (over all rows at once) or `"binary"` (class 1 alone).
    """

    name = "precision"

    def _whole(self, answered: Any, actual: Any) -> Any:
        return answered


class Recall(_PerClass):
    """The share of a class's targets that are found. `average` is as for `Precision`."""

    name = "recall"

    def _whole(self, answered: Any, actual: Any) -> Any:
        return actual


class FBeta(_PerClass):
    """The harmonic mean of precision and recall, in which recall counts `beta²` times as much."""

    def __init__(
        self,
        classes: int,
        beta: float = 1.0,
        *,
        average: Average = "macro",
        pad_token: int | None = None,
    ) -> None:
        scalar("FBeta", "beta", beta, 0)
        self.name, self.beta = f"f{beta:g}", beta
        super().__init__(classes, average=average, pad_token=pad_token)

    def _whole(self, answered: Any, actual: Any) -> Any:
        return (answered + self.beta**2 * actual) / (1 + self.beta**2)


class ConfusionMatrix(_OfClasses):
    """`[classes, classes]` counts, with a row for each target and a column for each answer."""

    name, higher_is_better = "confusion_matrix", None
    classes: int

    def __init__(self, classes: int, *, pad_token: int | None = None) -> None:
        super().__init__(classes, pad_token)

    def zeros(self) -> Array:
        return jnp.zeros((self.classes, self.classes), jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        return _tally((self.classes, self.classes), counted, labels, _answers(logits))

    def value(self, sums: Any) -> Any:
        return sums


class Auroc(_OfClasses):
    """The area under the ROC curve, for each class against the rest, averaged over the classes.

    Log-odds are counted in bins, within which they tie: 65,536 for up to four classes, and down to
    2,048 for many. A class that lacks positive or negative rows is left out.
    """

    name = "auroc"
    classes: int

    def __init__(self, classes: int, *, pad_token: int | None = None) -> None:
        super().__init__(classes, pad_token)
        self._bins = min(max(_BINS_OF_ALL_CLASSES // classes, _MIN_BINS), _MAX_BINS)

    def zeros(self) -> Array:
        return jnp.zeros((self.classes, 2, self._bins), jnp.int32)

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        classes = jnp.arange(self.classes)[None]
        is_positive, odds = labels[:, None] == classes, _log_odds(logits)
        place = jnp.clip(jnp.arcsinh(4 * odds) / _WIDEST_BIN_EDGE, -1, 1)
        place = jnp.where(jnp.isnan(place), jnp.where(is_positive, -1, 1), place)
        bins = jnp.round((place + 1) / 2 * (self._bins - 1)).astype(jnp.int32)
        cells = jnp.broadcast_arrays(counted[:, None], classes, is_positive.astype(jnp.int32), bins)
        return _tally((self.classes, 2, self._bins), *cells)

    def value(self, sums: Any) -> float:
        negative, positive = np.moveaxis(sums[sums.any(2).all(1)], 1, 0).astype(np.float64)
        if not len(positive):
            return math.nan
        wins = (positive * (negative.cumsum(1) - negative / 2)).sum(1)
        return float(np.mean(wins / (positive.sum(1) * negative.sum(1))))


def _log_odds(logits: Array) -> Array:
    """`log(p / (1 - p))`, without forming the `p` of the top class, which may round to 1."""
    is_top = jnp.arange(logits.shape[1])[None] == logits.argmax(1, keepdims=True)
    rest = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, logits), 1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(is_top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))
