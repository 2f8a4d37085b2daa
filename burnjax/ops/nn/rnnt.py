"""The RNN-T loss.

An alignment is a path through a lattice of `(step, labels emitted)`: a blank moves on a step, and a
label moves on a label. A cell depends only on the anti-diagonal before its own, so both passes loop
over those, with the whole batch at once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, check_rank, integer, lengths_of, operand, require
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.windows import pad_dim
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill

IMPOSSIBLE = -1e20  # Stands for log(0), so that sums of it stay finite, and far from any real loss.


def rnnt_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    logit_lengths: ArrayLike,
    target_lengths: ArrayLike,
    *,
    blank: int = 0,
    fused_log_softmax: bool = True,
) -> Array:
    """Return each row's transducer loss: `-log` of the probability of all its alignments.

    A label or a length that is out of range raises, or gives NaN under jit. Padding may hold
    anything.

    Args:
        logits: `[batch, steps, labels + 1, classes]`: the joiner's output at each step, after each
            number of labels.
        targets: `[batch, labels]` integers, padded at the end.
        logit_lengths: `[batch]`: the number of each row's steps, without padding.
        target_lengths: `[batch]`: the number of each row's labels, without padding.
        blank: The class that stands for no label. torchaudio's default is the last one.
        fused_log_softmax: Whether to normalize `logits`. Otherwise they are log-probabilities.

    Returns:
        `[batch]`.

    >>> one = jnp.array([1])
    >>> ops.rnnt_loss(jnp.zeros((1, 1, 2, 2)), one[None], one, one)  # A label and a blank: log(4)
    Array([1.386...], dtype=float32)
    """
    op = "rnnt_loss"
    scores, labels = (
        operand(op, logits, FLOATS, "logits"),
        operand(op, targets, ("int",), "targets"),
    )
    check_rank(op, "logits", scores, "batch", "steps", "labels + 1", "classes")
    batch, steps, width, classes = scores.shape
    if (
        labels.shape != (batch, width - 1)
        or integer(op, "blank", blank, 0) >= classes
        or steps == 0
    ):
        raise ValueError(
            f"{op} got logits of shape {scores.shape} and targets of shape {labels.shape}, but "
            "expected (batch, steps, labels + 1, classes) and (batch, labels), with a step or more "
            f"and a class for the blank, {blank}. Start the predictor's input with a blank."
        )
    frames = lengths_of(op, "logit_lengths", logit_lengths, batch=batch, maximum=steps)
    counts = lengths_of(op, "target_lengths", target_lengths, batch=batch, maximum=width - 1)
    labels, frames, counts = (x.astype(jnp.int32) for x in (labels, frames, counts))
    is_class = (labels >= 0) & (labels < classes) & (labels != blank)
    is_valid = is_class | (jnp.arange(width - 1)[None] >= counts[:, None])
    require(op, "targets", labels, is_valid, f"0 to {classes - 1}, but not the blank, {blank}")

    labels = pad_dim(jnp.where(is_class, labels, blank), 1, blank, 0, 1)
    losses = _rnnt(scores, labels, frames, counts, blank=blank, normalizes=bool(fused_log_softmax))
    fits = (frames >= 0) & (frames <= steps) & (counts >= 0) & (counts < width)
    losses = mask_fill(losses, ~(is_valid.all(1) & fits), jnp.nan)
    return cast(losses, autocast_float32(jnp.zeros((), scores.dtype)).dtype)


def _skewed(x: Array) -> Array:
    """`[batch, steps, width]` to `[steps + width, batch, width]`: one anti-diagonal a row."""
    batch, steps, width = x.shape
    # Rows that are read back one cell shorter each start one cell later.
    flat = pad_dim(x.mT, 2, IMPOSSIBLE, 0, width + 1).reshape(batch, width * (steps + width + 1))
    return flat[:, :-width].reshape(batch, width, steps + width).transpose(2, 0, 1)


def _unskewed(x: Array) -> Array:
    diagonals, batch, width = x.shape
    flat = pad_dim(x.transpose(1, 2, 0).reshape(batch, width * diagonals), 1, 0, 0, width)
    return flat.reshape(batch, width, diagonals + 1)[..., : diagonals - width].mT


def _log_probs(
    xp: Namespace, logits: XpArray, labels: XpArray, blank: int, normalizes: bool
) -> tuple[XpArray, XpArray, XpArray]:
    """For each cell: the log-probabilities of the blank and of the next label, and the log-sum."""
    of_label = xp.take_along_axis(logits, labels[..., None], axis=3)[..., 0]
    log_sum = xp.zeros_like(of_label)
    if normalizes:
        shift = xp.stop_gradient(xp.max(logits, axis=3))
        log_sum = shift + xp.log(xp.sum(xp.exp(logits - shift[..., None]), axis=3))
    return logits[..., blank] - log_sum, of_label - log_sum, log_sum


def _rnnt_forward(
    backend: Backend,
    logits: Array,
    labels: Array,
    frames: Array,
    counts: Array,
    blank: int,
    normalizes: bool,
) -> tuple[Array, Any]:
    _, steps, width, _ = logits.shape
    labels = jnp.broadcast_to(labels[:, None], logits.shape[:3])
    of_blank, of_label, log_sum = run_formula(
        backend, _log_probs, upcast(logits), labels, blank=blank, normalizes=normalizes
    )
    remaining = (counts[:, None] - jnp.arange(width))[:, None]
    is_real = (jnp.arange(steps) < frames[:, None])[..., None] & (remaining >= 0)
    moves = [
        _skewed(jnp.where(is_allowed, jnp.maximum(x, IMPOSSIBLE), IMPOSSIBLE))
        for x, is_allowed in ((of_blank, is_real), (of_label, is_real & (remaining > 0)))
    ]

    # alpha is the log-probability of reaching each cell.
    def step(alpha: Array, moves: list[Array]) -> tuple[Array, tuple[Array, Array]]:
        by_blank, by_label = alpha + moves[0], pad_dim(alpha + moves[1], 1, IMPOSSIBLE, 1, -1)
        return jnp.logaddexp(by_blank, by_label), (alpha, by_blank - by_label)

    start = jnp.where(jnp.arange(width) == 0, jnp.zeros_like(moves[0][0]), IMPOSSIBLE)
    diagonals: Any = lax.scan(step, start, moves)[1]
    alphas, blank_log_odds = diagonals
    is_last_diagonal = jnp.arange(steps + width)[:, None] == frames + counts
    is_end = is_last_diagonal[..., None] & (remaining[:, 0] == 0)
    losses = -jnp.where(is_end, alphas, 0).sum((0, 2))
    is_impossible = losses > -IMPOSSIBLE / 2
    saved = logits, labels[:, 0], log_sum, is_real, is_end & ~is_impossible[:, None], blank_log_odds
    return jnp.where(is_impossible, jnp.inf, losses), saved


def _logits_rule(
    xp: Namespace,
    logits: XpArray,
    log_sum: XpArray,
    is_real: XpArray,
    of_blank: XpArray,
    of_label: XpArray,
    labels: XpArray,
    classes: XpArray,
    blank: int,
    normalizes: bool,
) -> XpArray:
    """The softmax times the chance to pass a cell, less the chance to leave it by each class."""
    leaving = xp.where(classes == blank, of_blank, xp.where(classes == labels, of_label, 0))
    passing = xp.exp(logits - log_sum) * (of_blank + of_label) if normalizes else 0
    return xp.where(is_real, passing - leaving, 0)


def _rnnt_backward(
    backend: Backend, saved: Any, dy: Array, blank: int, normalizes: bool
) -> tuple[Array, None, None, None]:
    logits, labels, log_sum, is_real, is_end, blank_log_odds = saved

    # Each cell hands its posterior back to the two before it. The usual exp(alpha + beta - total)
    # would cancel the digits of three large logs.
    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        log_odds, ending = row
        of_blank = later * lax.logistic(log_odds)
        of_label = pad_dim(later * lax.logistic(-log_odds), 1, 0, -1, 1)
        return of_blank + of_label + ending, (of_blank, of_label)

    endings = jnp.where(is_end, dy[:, None], 0)
    _, posteriors = lax.scan(
        step, jnp.zeros_like(endings[0]), (blank_log_odds, endings), reverse=True
    )
    by_cell = (x[..., None] for x in (log_sum, is_real, *map(_unskewed, posteriors)))
    indices = labels[:, None, :, None], lax.iota(jnp.int32, logits.shape[3])
    dlogits = run_formula(
        backend,
        _logits_rule,
        upcast(logits),
        *by_cell,
        *indices,
        blank=blank,
        normalizes=normalizes,
    )
    return dlogits.astype(logits.dtype), None, None, None


_rnnt = Primitive("rnnt", _rnnt_forward, _rnnt_backward)
