"""A linear layer and its cross-entropy together, a block of classes at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import check_choice
from burnjax.core.backend_registry import Autodiff, Backend, current_backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.namespace import Namespace
from burnjax.ops.base.primitive import Kernel, Primitive, run_formula
from burnjax.ops.nn.cross_entropy import Reduction, Targets, check_targets, cross_entropy
from burnjax.ops.tensor.arithmetic import add, div, mul, sub
from burnjax.ops.tensor.comparison import equal_elem
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill, take
from burnjax.ops.tensor.matmul import add_bias, linear, linear_operands, matmul, matrix_product
from burnjax.ops.tensor.reduction import sum, upcast_op
from burnjax.ops.tensor.shape import with_shape

CLASSES_PER_BLOCK = 512
FEW_LOGITS = 2**21


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    targets: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    smoothing: ArrayLike = 0.0,
    pad_tokens: Sequence[int] = (),
    reduction: Reduction = "mean",
) -> Array:
    """Return `cross_entropy(linear(hidden, weight, bias), targets, ...)`.

    `hidden` is `[..., features]`, `weight` is `[features, classes]`, and `targets` is `[...]`.

    Under the hand-written rules, neither pass holds the logits of more than 512 classes or 256
    rows, unless they are few: no more than two million, or than the values of the weight.
    """
    options = weights, smoothing, pad_tokens, reduction
    loss, dtype = blocked_loss(hidden, weight, targets, bias, *options, reduction != "none")
    return cast(loss, dtype)


def blocked_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    targets: ArrayLike,
    bias: ArrayLike | None,
    weights: ArrayLike | None,
    smoothing: ArrayLike,
    pad_tokens: Sequence[int],
    reduction: Reduction,
    is_summed: bool,
) -> tuple[Array, Any]:
    """Return the loss before it is rounded to the dtype of the operands, and that dtype.

    `is_summed` says that the losses will likely share one cotangent. It affects only speed.
    """
    op = "linear_cross_entropy"
    check_choice(op, "reduction", reduction, get_args(Reduction))
    features, matrix, offsets = linear_operands(op, hidden, weight, bias)
    shape = (*features.shape[:-1], matrix.shape[1])
    checked = check_targets(op, shape, features.dtype, targets, weights, smoothing, pad_tokens)
    features = mask_fill(features, ~checked.counted[..., None], 0)  # Padding may hold a NaN.
    if not isinstance(current_backend(), Autodiff):
        options: Any = {"weights": weights, "smoothing": smoothing, "pad_tokens": pad_tokens}
        logits = upcast_op(linear(features, matrix, offsets))
        return cross_entropy(logits, targets, reduction=reduction, **options), features.dtype

    rows = with_shape(features, math.prod(shape[:-1]), matrix.shape[0])
    flat = checked._replace(labels=checked.labels.ravel(), counted=checked.counted.ravel())
    is_smoothed = not isinstance(smoothing, int | float) or smoothing != 0
    losses, mass = _row_losses(rows, matrix, offsets, flat, is_smoothed, is_summed)
    if reduction == "none":
        return with_shape(losses, *shape[:-1]), features.dtype
    total = sum(losses)
    if reduction == "mean":
        total = div(total, mask_fill(sum(mass), equal_elem(sum(mass), 0), 1))
    return total, features.dtype


def _row_losses(
    rows: Array,
    matrix: Array,
    bias: Array | None,
    targets: Targets,
    is_smoothed: bool,
    is_summed: bool,
) -> tuple[Array, Array]:
    """Return each row's loss, and the weight of its target."""
    classes, share = matrix.shape[1], targets.smoothing
    weights = jnp.ones(classes, share.dtype) if targets.weights is None else targets.weights
    labels = jnp.where(targets.counted, targets.labels, 0)
    mass = mask_fill(take(weights, labels, dim=0), ~targets.counted, 0)  # NaN if out of range.
    # What a sum of the losses makes the cotangent of each `log_total`.
    expected_cotangent = mass * (1 - share) + targets.counted * (share / classes * weights.sum())
    expected_cotangent = lax.stop_gradient(expected_cotangent)
    log_total, target_logit = _summarize(
        rows, matrix, bias, labels, expected_cotangent if is_summed else None
    )
    losses = mul(mass, mask_fill(sub(log_total, target_logit), ~targets.counted, 0))
    if is_smoothed:
        # The weighted sum of a row's logits is linear in the row, so it needs no logits.
        logit_sum = matmul(upcast_op(rows), matmul(upcast_op(matrix), weights))
        if bias is not None:
            logit_sum = add(logit_sum, matmul(upcast_op(bias), weights))
        spread = mask_fill(sub(mul(log_total, sum(weights)), logit_sum), ~targets.counted, 0)
        # A bias of -inf makes the spread infinite, which a traced share of 0 must not pass on.
        spread = mask_fill(spread, (share == 0) & jnp.isinf(spread), 0)
        losses = add(mul(losses, 1 - share), mul(spread, share / classes))
    return losses, mass


class Head(NamedTuple):
    rows: Array
    table: Array  # `[classes, features]`
    bias: Array | None
    labels: Array


class LogSumExpStats(NamedTuple):
    """For each row: its largest logit, its sum of `exp(logit - row_max)`, and the target's."""

    row_max: Array
    total: Array
    picked: Array


Gradients = tuple[Array, Array, Array | None]


def _block_size(rows: int, classes: int, features: int) -> int:
    if isinstance(rows, int) and rows * classes <= max(FEW_LOGITS, classes * features):
        return classes
    return math.ceil(classes / math.ceil(classes / CLASSES_PER_BLOCK))


class _Blocks:
    """Blocks of `[classes, features]`. The last is moved back to fit, and its overlap hidden."""

    def __init__(self, backend: Backend, head: Head) -> None:
        rows, table, bias, _ = head
        self._backend, self._rows, self._table, self._bias = backend, rows, table, bias
        self._size = _block_size(rows.shape[0], *table.shape)
        self.starts = jnp.arange(0, len(table), self._size, dtype=jnp.int32)

    def part(self, array: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, start, self._size)

    def add(self, array: Array, start: Array, values: Array) -> Array:
        total = self.part(array, start) + values.astype(array.dtype)
        return lax.dynamic_update_slice_in_dim(array, total, start, 0)

    def logits(self, start: Array) -> tuple[Array, Array]:
        """Return a block's logits, and their class numbers, which are -1 in the overlap."""
        bias = None if self._bias is None else upcast(self.part(self._bias, start))
        product = matrix_product(self._backend, self._rows, self.part(self._table, start).T)
        classes = self.part(lax.iota(jnp.int32, len(self._table)), start)
        return add_bias(self._backend, upcast(product), bias), jnp.where(
            classes < start, -1, classes
        )


def _absorb(
    xp: Namespace, row_max: Any, total: Any, picked: Any, logits: Any, classes: Any, labels: Any
) -> tuple[Any, Any, Any]:
    """Take a block into each row's `LogSumExpStats`."""
    new_top = xp.maximum(row_max, xp.stop_gradient(xp.max(logits, axis=-1)))
    weights = xp.where(classes < 0, 0, xp.exp(logits - new_top[:, None]))
    column = labels - (classes[-1] + 1 - classes.shape[0])
    is_here = (column >= 0) & (labels <= classes[-1])
    found = xp.take_along_axis(logits, xp.where(is_here, column, 0)[:, None], axis=1)[:, 0]
    total = total * xp.exp(row_max - new_top) + xp.sum(weights, axis=-1)
    return new_top, total, xp.where(is_here, found, picked)


@Kernel
def linear_logsumexp_fwd(
    backend: Backend, head: Head, expected_cotangent: Array | None
) -> tuple[LogSumExpStats, Any]:
    """A backend may also return work done early, which `linear_logsumexp_bwd` gets back."""
    blocks = _Blocks(backend, head)

    def step(sums: tuple[Array, ...], start: Array) -> tuple[Any, None]:
        return run_formula(backend, _absorb, *sums, *blocks.logits(start), head.labels), None

    zeros = jnp.zeros_like(head.labels, upcast(head.rows).dtype)
    lowest = zeros + np.finfo(zeros.dtype).min  # Not -inf, which a block of -inf would make NaN.
    return LogSumExpStats(*lax.scan(step, (lowest, zeros, zeros), blocks.starts)[0]), None


def _logit_grads(xp: Namespace, logits: Any, classes: Any, *per_row: Any) -> Any:
    labels, row_max, total, dlog_total, dpicked = (each[:, None] for each in per_row)
    weights = xp.where(classes < 0, 0, xp.exp(logits - row_max))
    return dlog_total / total * weights + xp.where(classes == labels, dpicked, 0)


@Kernel
def linear_logsumexp_bwd(
    backend: Backend,
    early: Any,
    head: Head,
    summary: LogSumExpStats,
    cotangents: tuple[Array, Array],
) -> Gradients:
    rows, table, bias, labels = head
    blocks, per_row = _Blocks(backend, head), (labels, summary.row_max, summary.total)

    def step(grads: tuple[Any, ...], start: Array) -> tuple[tuple[Any, ...], None]:
        drows, dtable, dbias = grads
        dlogits = run_formula(backend, _logit_grads, *blocks.logits(start), *per_row, *cotangents)
        dbias = None if dbias is None else blocks.add(dbias, start, dlogits.sum(0))
        dlogits = dlogits.astype(rows.dtype)
        drows += matrix_product(backend, dlogits, blocks.part(table, start))
        return (
            drows,
            blocks.add(dtable, start, matrix_product(backend, dlogits.T, rows)),
            dbias,
        ), None

    zeros = (
        jnp.zeros_like(upcast(rows)),
        jnp.zeros_like(table),
        None if bias is None else jnp.zeros_like(bias),
    )
    (drows, dtable, dbias), _ = lax.scan(step, zeros, blocks.starts)
    return drows.astype(rows.dtype), dtable, dbias


def _summarize_forward(
    backend: Backend,
    rows: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    expected_cotangent: Array | None,
) -> tuple[tuple[Array, Array], Any]:
    """Return the log-sum-exp of each row's logits, and its target's logit."""
    # The transpose is free for a tied embedding, and each block is then one run of memory.
    head = Head(rows, weight.T, bias, labels)
    summary, early = linear_logsumexp_fwd(backend, head, expected_cotangent)
    return (summary.row_max + jnp.log(summary.total), summary.picked), (early, head, summary)


def _summarize_backward(
    backend: Backend, saved: tuple[Any, Head, LogSumExpStats], cotangents: tuple[Array, Array]
) -> tuple[Any, ...]:
    drows, dtable, dbias = linear_logsumexp_bwd(backend, *saved, cotangents)
    return drows, dtable.T, dbias, None, None


_summarize = Primitive("linear_logsumexp", _summarize_forward, _summarize_backward)
