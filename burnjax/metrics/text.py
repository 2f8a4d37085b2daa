"""Metrics of generated text: BLEU, ROUGE-L and error rates.

Predictions and targets are `[batch, steps]` token ids, and may differ in their number of steps.
Tokens equal to `pad_token` are dropped from both, wherever they stand.
"""

import abc
import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import check_choice, integer, scalar
from burnjax._utils.padding import without_padding
from burnjax.core.dtypes import describe, kind_of
from burnjax.metrics.base import Metric, Ratio

Smoothing = Literal["none", "add_epsilon", "exponential"]

_ROWS_SCORED = 64


class _Tokens(NamedTuple):
    ids: Array  # [batch, steps]
    is_real: Array  # False at padding.

    @property
    def lengths(self) -> Array:
        return self.is_real.sum(1)

    def equal(self, other: "_Tokens") -> Array:
        """`[batch, steps, other's steps]`: where two real tokens are the same."""
        are_real = self.is_real[:, :, None] & other.is_real[:, None]
        return are_real & (self.ids[:, :, None] == other.ids[:, None])

    def right_padded(self) -> "_Tokens":
        order = jnp.argsort(~self.is_real, 1, stable=True)
        return _Tokens(*(jnp.take_along_axis(x, order, 1) for x in self))


class _TextMetric(Metric):
    def __init__(self, pad_token: int | None = None) -> None:
        self.pad_token = pad_token

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        pair = predictions, targets
        if any(x.shape[:-1] != rows.shape or kind_of(x.dtype) != "int" for x in pair):
            raise ValueError(
                f"{type(self).__name__} got predictions of {describe(predictions)} and targets of "
                f"{describe(targets)}, but expected integer token ids of [batch, steps]. Decode "
                "logits first, such as with logits.argmax(-1), and put pad_token past the end of "
                "each prediction."
            )
        # Without a token to end them, predictions of a step for each target's end where those do.
        is_aligned = self.pad_token is None and predictions.shape == targets.shape
        predicted = self._tokens(predictions, targets if is_aligned else predictions)
        per_row = self._per_row(predicted, self._tokens(targets, targets))
        return jnp.where(rows[None], jnp.stack(per_row), 0).sum(1)

    def _tokens(self, ids: Array, padded_like: Array) -> _Tokens:
        ids = jnp.asarray(ids)
        is_real = jnp.ones_like(ids, bool)
        if self.pad_token is not None:
            is_real = ids.astype(jnp.int32) != self.pad_token
        return _Tokens(ids, without_padding(padded_like, is_real))

    @abc.abstractmethod
    def _per_row(self, predicted: _Tokens, target: _Tokens) -> list[Array]:
        """Return what each row adds to each of the sums."""


def _best_alignment(a: _Tokens, b: _Tokens, match: int, mismatch: int) -> Array:
    """The highest score of pairing tokens of `a` and `b` in order, where skipping one is free."""

    def next_row(best: Array, token: tuple[Array, Array]) -> tuple[Array, None]:
        # best[:, j] is the score of the tokens of `a` so far against the first j of `b`.
        id, is_real = (x[:, None] for x in token)
        gain = jnp.where(is_real & b.is_real, jnp.where(id == b.ids, match, mismatch), 0)
        paired = jnp.pad(best[:, :-1] + gain, ((0, 0), (1, 0)))
        return lax.cummax(jnp.maximum(best, paired), 1), None

    start = jnp.pad(jnp.zeros_like(b.ids, int), ((0, 0), (1, 0)))
    best: Array = lax.scan(next_row, start, (a.ids.T, a.is_real.T))[0]
    return best[:, -1]


class _ErrorRate(_TextMetric, Ratio):
    higher_is_better, _dtype = False, jnp.int32

    def _per_row(self, predicted: _Tokens, target: _Tokens) -> list[Array]:
        # Against deleting one text and inserting the other, a match saves two edits, and a
        # substitution one.
        saved = _best_alignment(predicted, target, match=2, mismatch=1)
        return [predicted.lengths + target.lengths - saved, target.lengths]


class CharErrorRate(_ErrorRate):
    """The character error rate (CER): all rows' edit distances, over all their targets' lengths.

    The edit distance is Levenshtein's. Predictions and targets are `[batch, steps]` ids, one for
    each character. Insertions can raise it above 1. Its name is `cer`.

    Args:
        pad_token: Tokens equal to this are dropped from both.

    >>> metric, read, written = metrics.CharErrorRate(), [[*b"barns"]], [[*b"burn"]]
    >>> metric.value(metric.measure(np.array(read), np.array(written), rows=np.array([True])))
    0.5
    """

    name = "cer"


class WordErrorRate(_ErrorRate):
    """The word error rate (WER): `CharErrorRate` for ids that each stand for a whole word.

    On the ids of a subword tokenizer, it is the token error rate. Its name is `wer`.

    Args:
        pad_token: Tokens equal to this are dropped from both.
    """

    name = "wer"


class RougeLScore(_TextMetric, Ratio):
    """ROUGE-L: the mean over the rows of the F1 score of their longest common subsequence.

    Predictions and targets are `[batch, steps]` token ids. A row in which either is empty scores 0.
    Its name is `rouge_l`.

    Args:
        pad_token: Tokens equal to this are dropped from both.
    """

    name, higher_is_better = "rouge_l", True

    def _per_row(self, predicted: _Tokens, target: _Tokens) -> list[Array]:
        common = _best_alignment(predicted, target, match=1, mismatch=0)
        f1 = 2 * common / jnp.maximum(predicted.lengths + target.lengths, 1)
        return [f1, jnp.ones_like(f1)]


class BleuScore(_TextMetric):
    """Corpus BLEU, from 0 to 1: the geometric mean of n-gram precisions, times a brevity penalty.

    Predictions and targets are `[batch, steps]` token ids, so a row has one reference. Its name is
    `bleu`, or `bleu_2` for a `max_n` of 2.

    Args:
        max_n: The length of the longest n-grams.
        pad_token: Tokens equal to this are dropped from both.
        smoothing: What a length of n-gram without any match counts as: with `"none"` no match,
            which makes the score 0, with `"add_epsilon"` `epsilon` matches, and with
            `"exponential"` 1/2 for the first such length, 1/4 for the next, and so on. These are
            methods 1 and 3 of Chen and Cherry (2014).
        epsilon: For `"add_epsilon"`.
    """

    higher_is_better = True

    def __init__(
        self,
        max_n: int = 4,
        pad_token: int | None = None,
        smoothing: Smoothing = "none",
        *,
        epsilon: float = 0.1,
    ) -> None:
        super().__init__(pad_token)
        self.max_n = integer("BleuScore", "max_n", max_n, minimum=1)
        check_choice("BleuScore", "smoothing", smoothing, get_args(Smoothing))
        scalar("BleuScore", "epsilon", epsilon, 0, 1)
        self.smoothing, self.epsilon = smoothing, epsilon
        self.name = "bleu" if max_n == 4 else f"bleu_{max_n}"

    def zeros(self) -> Array:
        return jnp.zeros(2 * self.max_n + 1, jnp.int32)

    def _per_row(self, predicted: _Tokens, target: _Tokens) -> list[Array]:
        predicted, target = predicted.right_padded(), target.right_padded()
        # At [:, i, j]: whether the predicted n-gram at i is also at j.
        in_target, in_earlier = predicted.equal(target), jnp.tril(predicted.equal(predicted), -1)
        matches, totals = [], []
        for n in range(1, self.max_n + 1):
            # Clipping: an n-gram matches only as many times as the target has it.
            matches.append((in_earlier.sum(2) < in_target.sum(2)).sum(1))
            totals.append(jnp.maximum(predicted.lengths - n + 1, 0))
            in_target, in_earlier = (x[:, :-1, :-1] & x[:, 1:, 1:] for x in (in_target, in_earlier))
        return [*matches, *totals, target.lengths]

    def value(self, sums: Any) -> float:
        (matches, totals), target_length = np.reshape(sums[:-1], (2, -1)), int(sums[-1])
        if not target_length:
            return math.nan
        if not matches.any() or not totals.all():
            return 0.0
        smoothed: dict[str, Any] = {
            "none": 0,
            "add_epsilon": self.epsilon,
            "exponential": 0.5 ** np.cumsum(np.equal(matches, 0)),
        }
        precisions = np.where(matches, matches, smoothed[self.smoothing]) / totals
        brevity_penalty = min(1, math.exp(1 - target_length / int(totals[0])))
        return brevity_penalty * float(np.prod(precisions ** (1 / self.max_n)))


def score_sequences(
    metric: Metric, predictions: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]
) -> float:
    """Score lists of words, or strings by character, with a metric whose `pad_token` is 0."""
    ids = collections.defaultdict[str, int](itertools.count(1).__next__)
    pairs = sorted(zip(predictions, targets, strict=True), key=lambda x: max(map(len, x)))
    measure, sums = jax.jit(metric.measure), np.zeros(metric.zeros().shape)
    for start in range(0, len(pairs), _ROWS_SCORED):
        some = pairs[start : start + _ROWS_SCORED]
        width = max(1 << max(map(len, some[-1])).bit_length(), 64)  # Few widths compile.
        batch = np.zeros((_ROWS_SCORED, 2, width), np.int32)
        for row, pair in zip(batch, some, strict=False):
            for place, words in zip(row, pair, strict=True):
                place[: len(words)] = [ids[word] for word in words]
        sums += np.asarray(measure(batch[:, 0], batch[:, 1], np.arange(_ROWS_SCORED) < len(some)))
    return float(metric.value(sums))
