"""Losses."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import as_array, describe, widen
from burnjax.core.errors import suggest
from burnjax.ops.activation import exp, log_probabilities
from burnjax.ops.arguments import check_vector, floats, integer, scalar
from burnjax.ops.primitive import Primitive

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    pad_tokens: Sequence[int] = (),
    reduction: Reduction = "mean",
) -> Array:
    """Score `[..., classes]` logits against `[...]` integer targets.

    `weights` has one value a class, and the mean divides by the weights of the targets.
    `smoothing` spreads that share of each target over all classes. A target in `pad_tokens`
    counts nowhere. Any other target out of range raises `IndexError`, or gives NaN under jit.
    """
    op = "cross_entropy"
    if reduction not in get_args(Reduction):
        raise ValueError(
            f"{op} has no reduction {reduction!r}. {suggest(reduction, get_args(Reduction))}"
        )
    (scores,) = floats(op, logits=logits)
    pads = tuple(integer(op, "pad_tokens", token) for token in pad_tokens)
    labels = _labels(targets, scores, pads)
    dtype, classes = jnp.promote_types(scores.dtype, jnp.float32), scores.shape[-1]
    class_weights = None
    if weights is not None:
        class_weights = as_array(weights, f"The weights of {op}").astype(dtype)
        check_vector(op, "weights", class_weights, classes, "a class")
    share = jnp.asarray(scalar(op, "smoothing", smoothing, 0, 1), dtype)
    return _cross_entropy(scores, labels, class_weights, share, pads=pads, reduction=reduction)


def _labels(targets: ArrayLike, logits: Array, pads: tuple[int, ...]) -> Array:
    labels = as_array(targets, "The targets of cross_entropy")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"cross_entropy got targets of {describe(labels)}, but expected integer class "
            "numbers. Take the argmax of one-hot targets."
        )
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy got targets of shape {labels.shape} for logits of shape "
            f"{logits.shape}, but expected {logits.shape[:-1]}: classes are on the last dim."
        )
    if not isinstance(labels, Tracer):
        values, classes = np.asarray(labels).astype(np.int64), logits.shape[-1]
        if (wrong := ((values < 0) | (values >= classes)) & ~np.isin(values, pads)).any():
            raise IndexError(
                f"cross_entropy got the label {values[wrong][0]}, but expected 0 to {classes - 1} "
                f"for logits of shape {logits.shape}. If it marks padding, list it in pad_tokens."
            )
    return labels.astype(jnp.promote_types(labels.dtype, jnp.int32))


class _Saved(NamedTuple):
    log_probs: Array
    labels: Array
    weights: Array | None
    smoothing: Array
    loss: Array
    divisor: Array


class _Targets(NamedTuple):
    """The labels as `[..., classes]` arrays, which XLA fuses into their consumers."""

    hot: Array  # 1 at the label: all 0 for padding, and all NaN for a label out of range.
    uniform: Array  # 1 / classes, or 0 for padding.

    def smoothed(self, smoothing: Array) -> Array:
        return (1 - smoothing) * self.hot + smoothing * self.uniform


def _is_counted(labels: Array, pads: tuple[int, ...]) -> Array:
    return ~jnp.isin(labels, jnp.array(pads, labels.dtype))[..., None]


def _targets(labels: Array, log_probs: Array, pads: tuple[int, ...]) -> _Targets:
    classes, counted = log_probs.shape[-1], _is_counted(labels, pads)
    labels = labels[..., None]
    hot = (labels == jnp.broadcast_to(jnp.arange(classes), log_probs.shape)).astype(log_probs.dtype)
    hot = jnp.where((labels >= 0) & (labels < classes), hot, jnp.nan)
    return _Targets(jnp.where(counted, hot, 0), counted.astype(log_probs.dtype) / classes)


def _weighted(x: Array, weights: Array | None) -> Array:
    return x if weights is None else x * jnp.broadcast_to(weights, x.shape)


def _surprise(mass: Array, log_probs: Array) -> Array:
    """Return `-mass * log_probs`, in which a class with no mass may be impossible."""
    return -mass * jnp.where((mass == 0) & jnp.isneginf(log_probs), 0, log_probs)


def _cross_entropy_forward(
    backend: Backend,
    logits: Array,
    labels: Array,
    weights: Array | None,
    smoothing: Array,
    pads: tuple[int, ...],
    reduction: Reduction,
) -> tuple[Array, _Saved]:
    # Padded rows are blanked, so that not even a NaN in one can count.
    scores = jnp.where(_is_counted(labels, pads), widen(logits), 0)
    log_probs = log_probabilities(backend, scores, -1)
    targets = _targets(labels, log_probs, pads)
    loss = _surprise(_weighted(targets.smoothed(smoothing), weights), log_probs).sum(-1)
    divisor = (
        _weighted(targets.hot, weights).sum() if reduction == "mean" else jnp.ones_like(smoothing)
    )
    divisor = jnp.where(divisor == 0, 1, divisor)  # Nothing but padding gives 0, not NaN.
    if reduction != "none":
        loss = loss.sum() / divisor
    return loss.astype(logits.dtype), _Saved(log_probs, labels, weights, smoothing, loss, divisor)


def _cross_entropy_backward(
    backend: Backend, saved: _Saved, dy: Array, pads: tuple[int, ...], reduction: Reduction
) -> tuple[Any, ...]:
    log_probs, labels, weights, smoothing, loss, divisor = saved
    targets = _targets(labels, log_probs, pads)
    shares = targets.smoothed(smoothing)
    mass = _weighted(shares, weights)
    drow = jnp.broadcast_to(widen(dy) / divisor, labels.shape)[..., None]

    # Without weights a row's mass is 1, and this is the familiar softmax minus target.
    dlogits = drow * (mass.sum(-1, keepdims=True) * exp(backend, log_probs) - mass)
    dsmoothing = drow * _surprise(_weighted(targets.uniform - targets.hot, weights), log_probs)
    dweights = None
    if weights is not None:
        dweights = drow * _surprise(shares, log_probs)
        if reduction == "mean":
            dweights -= drow * loss * targets.hot  # Through the divisor.
        dweights = dweights.sum(range(labels.ndim))
    return dlogits.astype(dy.dtype), None, dweights, dsmoothing.sum()


_cross_entropy = Primitive("cross_entropy", _cross_entropy_forward, _cross_entropy_backward)
