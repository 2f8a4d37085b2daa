"""Cross-entropy of logits, whose classes are on the last dim."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from burnjax._utils.checks import (
    FLOATS,
    Shape,
    check_choice,
    check_rank,
    check_shape,
    check_vector,
    floats,
    integer,
    operand,
    scalar,
)
from burnjax._utils.padding import padding_of, without_padding
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import as_array, describe, upcast
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.elementwise import elementwise
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.nn.activation import log_probabilities, log_softmax
from burnjax.ops.tensor.arithmetic import div_scalar
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.reduction import sum, upcast_op

Reduction = Literal["mean", "sum", "none"]


class Targets(NamedTuple):
    """The checked options of a cross-entropy."""

    labels: Array
    counted: Array  # False for padding.
    weights: Array | None
    smoothing: Array


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    pad_tokens: Sequence[int] = (),
    reduction: Reduction = "mean",
) -> Array:
    """Softmax cross-entropy: `-log_softmax(logits)[target]` for each row.

    Args:
        logits: `[..., classes]`.
        targets: `[...]` class numbers. One out of range raises, or gives NaN under jit.
        weights: `[classes]`. The mean then divides by the weights of the targets.
        smoothing: Label smoothing: the share of each target that is spread over all classes.
        pad_tokens: Targets that count nowhere, like PyTorch's `ignore_index`. Nor does the
            padding of a `data.PaddingBatcher`.
        reduction: `"mean"`, `"sum"`, or `"none"` for a result of `[...]`.

    >>> round(ops.cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, 1])).item(), 4)
    0.6931
    """
    op = "cross_entropy"
    check_choice(op, "reduction", reduction, get_args(Reduction))
    scores = autocast_float32(operand(op, logits, FLOATS, "logits"))
    checked = check_targets(op, scores.shape, scores.dtype, targets, weights, smoothing, pad_tokens)
    return _cross_entropy(scores, *checked, reduction=reduction, is_normalized=False)


def nll_loss(log_probs: Array, targets: Targets, reduction: Reduction) -> Array:
    """`cross_entropy` without its softmax."""
    return _cross_entropy(log_probs, *targets, reduction=reduction, is_normalized=True)


def check_targets(
    op: str,
    logits_shape: Shape,
    dtype: DTypeLike,
    targets: ArrayLike,
    weights: ArrayLike | None,
    smoothing: ArrayLike,
    pad_tokens: Sequence[int],
) -> Targets:
    labels = as_array(targets, f"The targets of {op}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{op} got targets of {describe(labels)}, but expected integer class numbers. "
            "For probabilities, use cross_entropy_with_logits."
        )
    if not logits_shape or labels.shape != logits_shape[:-1]:
        raise ValueError(
            f"{op} got targets of shape {labels.shape} for logits of shape {logits_shape}, "
            f"but expected {logits_shape[:-1]}: classes are on the last dim."
        )
    pads, classes = [integer(op, "pad_tokens", token) for token in pad_tokens], logits_shape[-1]
    is_padding = padding_of(targets)
    if not isinstance(labels, Tracer) and not isinstance(is_padding, Tracer):
        values = np.asarray(labels).astype(np.int64)
        values = values if is_padding is None else np.where(is_padding, 0, values)
        if (wrong := ((values < 0) | (values >= classes)) & ~np.isin(values, pads)).any():
            raise IndexError(
                f"{op} got the label {values[wrong][0]}, but expected 0 to {classes - 1} for "
                f"logits of shape {logits_shape}. If it marks padding, list it in pad_tokens."
            )
    labels, wide = (
        labels.astype(jnp.promote_types(labels.dtype, jnp.int32)),
        jnp.promote_types(dtype, jnp.float32),
    )
    class_weights = None if weights is None else cast(weights, wide)
    check_vector(op, "weights", class_weights, classes, "a class")
    share = jnp.asarray(scalar(op, "smoothing", smoothing, 0, 1), wide)
    counted = without_padding(targets, ~jnp.isin(labels, jnp.array(pads, labels.dtype)))
    return Targets(labels, counted, class_weights, share)


def _spread(
    xp: Namespace, labels: XpArray, counted: XpArray, like: XpArray
) -> tuple[XpArray, XpArray]:
    """Return the one-hot and the uniform distribution of each row, or zeros for padding.

    XLA fuses these into their consumers. A label out of range gives a row of NaN.
    """
    classes, labels, counted = like.shape[-1], labels[..., None], counted[..., None]
    hot = xp.astype(labels == xp.arange(classes), like.dtype)
    hot = xp.where((labels >= 0) & (labels < classes), hot, math.nan)
    return xp.where(counted, hot, 0), xp.astype(counted, like.dtype) / classes


def _weighted(x: Any, weights: Any) -> Any:
    return x if weights is None else x * weights


def _nll(xp: Namespace, mass: XpArray, log_probs: XpArray) -> XpArray:
    """Return `-mass * log_probs`, in which a class with no mass may be impossible."""
    return -mass * xp.where((mass == 0) & (log_probs == -math.inf), 0, log_probs)


def _loss(
    xp: Namespace,
    logits: XpArray,
    labels: XpArray,
    counted: XpArray,
    weights: XpArray,
    smoothing: XpArray,
    reduction: Reduction,
    is_normalized: bool,
) -> tuple[XpArray, XpArray, XpArray]:
    # Padded rows are blanked, so that not even a NaN in one can count.
    log_probs = xp.where(counted[..., None], logits, 0)
    log_probs = log_probs if is_normalized else log_probabilities(xp, log_probs, -1)
    hot, uniform = _spread(xp, labels, counted, log_probs)
    mass = _weighted((1 - smoothing) * hot + smoothing * uniform, weights)
    loss = xp.sum(_nll(xp, mass, log_probs), axis=-1)
    divisor = xp.sum(_weighted(hot, weights)) if reduction == "mean" else xp.ones_like(smoothing)
    divisor = xp.where(divisor == 0, 1, divisor)  # Nothing but padding gives 0, not NaN.
    return loss if reduction == "none" else xp.sum(loss) / divisor, log_probs, divisor


def _loss_rule(
    xp: Namespace,
    dy: XpArray,
    loss: XpArray,
    log_probs: XpArray,
    divisor: XpArray,
    *targets: XpArray,
    reduction: Reduction,
    is_normalized: bool,
) -> tuple[XpArray, XpArray, XpArray]:
    labels, counted, weights, smoothing = targets
    hot, uniform = _spread(xp, labels, counted, log_probs)
    shares = (1 - smoothing) * hot + smoothing * uniform
    mass, drow = _weighted(shares, weights), (dy / divisor)[..., None]

    # Without weights a row's mass is 1, and this is the familiar softmax minus target.
    softmax = 0 if is_normalized else xp.sum(mass, axis=-1, keepdims=True) * xp.exp(log_probs)
    dlogits = drow * (softmax - mass)
    dsmoothing = xp.sum(drow * _nll(xp, _weighted(uniform - hot, weights), log_probs))
    if weights is None:
        return dlogits, None, dsmoothing
    dweights = drow * _nll(xp, shares, log_probs)
    if reduction == "mean":
        dweights = dweights - drow * loss * hot  # Through the divisor.
    return dlogits, xp.sum(dweights[None], axis=tuple(range(dweights.ndim))), dsmoothing


def _cross_entropy_forward(
    backend: Backend, logits: Array, *targets: Array, **options: Any
) -> tuple[Array, tuple[Array, ...]]:
    loss, *kept = run_formula(backend, _loss, upcast(logits), *targets, **options)
    return loss.astype(logits.dtype), (loss, *kept, *targets)


def _cross_entropy_backward(
    backend: Backend, saved: tuple[Array, ...], dy: Array, **options: Any
) -> tuple[Any, ...]:
    dlogits, *others = run_formula(backend, _loss_rule, upcast(dy), *saved, **options)
    return dlogits.astype(dy.dtype), None, None, *others


_cross_entropy = Primitive("cross_entropy", _cross_entropy_forward, _cross_entropy_backward)


def cross_entropy_with_logits(logits: ArrayLike, target_probs: ArrayLike) -> Array:
    """Score `[..., classes]` logits against probabilities of that shape, and average the rows."""
    op = "cross_entropy_with_logits"
    scores, probs = map(autocast_float32, floats(op, logits=logits, target_probs=target_probs))
    check_rank(op, "logits", scores, "...", "classes")
    check_shape(op, "target_probs", probs, scores.shape)
    total = sum(_nll_op(upcast_op(probs), log_softmax(upcast_op(scores), -1)))
    return cast(div_scalar(total, jnp.maximum(math.prod(scores.shape[:-1]), 1)), scores.dtype)


def _nll_rule(
    xp: Namespace, dy: XpArray, mass: XpArray, log_probs: XpArray
) -> tuple[XpArray, XpArray]:
    return -dy * xp.where((mass == 0) & (log_probs == -math.inf), 0, log_probs), -dy * mass


_nll_op = elementwise("surprisal", _nll, _nll_rule)
