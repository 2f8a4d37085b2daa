"""The log-sum-exp of a linear layer's logits, a block of classes at a time to bound the memory."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.core.static import Static
from burnjax.ops.base.kernels.general import add_bias, matmul, matmul_nt, run_formula
from burnjax.ops.base.kernels.kernel import Kernel, block_size
from burnjax.ops.base.namespace import Namespace, XpArray

CLASSES_PER_BLOCK = 512
FEW_LOGITS = 2**21


class Head(NamedTuple):
    rows: Array
    table: Array  # `[classes, features]`
    bias: Array | None
    labels: Array


class Logits(NamedTuple):
    products: Array  # `[rows, columns]`, to which the bias is still to be added.
    bias: Array | None
    labels: Array
    classes: Static[int]  # The columns past so many are padding.


class LogSumExpStats(NamedTuple):
    """For each row: its largest logit, its sum of `exp(logit - row_max)`, and the target's."""

    row_max: Array
    row_sum: Array
    picked: Array


HeadGrads = tuple[Array, Array, Array | None]


def classes_per_block(head: Head) -> int:
    rows, (classes, features) = head.rows.shape[0], head.table.shape
    if isinstance(rows, int) and rows * classes <= max(FEW_LOGITS, classes * features):
        return classes
    return math.ceil(classes / math.ceil(classes / CLASSES_PER_BLOCK))


class ClassBlocks:
    """Blocks of `[classes, features]`. The last is moved back to fit, and its overlap hidden."""

    def __init__(self, backend: Backend, head: Head, size: int) -> None:
        rows, table, bias, _ = head
        self._backend, self._rows, self._table, self._bias = backend, rows, table, bias
        self._size = block_size(backend, size)
        self.starts = jnp.arange(0, len(table), self._size, dtype=jnp.int32)

    def part(self, array: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, start, self._size)

    def add(self, array: Array, start: Array, values: Array) -> Array:
        row_sum = self.part(array, start) + values.astype(array.dtype)
        return lax.dynamic_update_slice_in_dim(array, row_sum, start, 0)

    def logits(self, start: Array) -> tuple[Array, Array]:
        """Return a block's logits, and their class numbers, which are -1 in the overlap."""
        bias = None if self._bias is None else upcast(self.part(self._bias, start))
        product = matmul(self._backend, self._rows, self.part(self._table, start).T)
        classes = self.part(lax.iota(jnp.int32, len(self._table)), start)
        return add_bias(self._backend, upcast(product), bias), jnp.where(
            classes < start, -1, classes
        )

    def zero_grads(self) -> HeadGrads:
        dbias = None if self._bias is None else jnp.zeros_like(self._bias)
        return jnp.zeros_like(upcast(self._rows)), jnp.zeros_like(self._table), dbias

    def with_grads(self, grads: HeadGrads, dlogits: Array, start: Array) -> HeadGrads:
        """Add what follows from the cotangent of a block's logits."""
        drows, dtable, dbias = grads
        dbias = None if dbias is None else self.add(dbias, start, dlogits.sum(0))
        dlogits = dlogits.astype(self._rows.dtype)
        drows += matmul(self._backend, dlogits, self.part(self._table, start))
        return drows, self.add(dtable, start, matmul(self._backend, dlogits.T, self._rows)), dbias


def _absorb(
    xp: Namespace,
    row_max: XpArray,
    row_sum: XpArray,
    picked: XpArray,
    logits: XpArray,
    classes: XpArray,
    labels: XpArray,
) -> tuple[XpArray, XpArray, XpArray]:
    """Take a block into each row's `LogSumExpStats`."""
    new_max = xp.maximum(row_max, xp.stop_gradient(xp.max(logits, axis=-1)))
    weights = xp.where(classes < 0, 0, xp.exp(logits - new_max[:, None]))
    column = labels - (classes[-1] + 1 - classes.shape[0])
    is_here = (column >= 0) & (labels <= classes[-1])
    found = xp.take_along_axis(logits, xp.where(is_here, column, 0)[:, None], axis=1)[:, 0]
    row_sum = row_sum * xp.exp(row_max - new_max) + xp.sum(weights, axis=-1)
    return new_max, row_sum, xp.where(is_here, found, picked)


@Kernel
def linear_logsumexp_fwd(
    backend: Backend, head: Head, expected_cotangent: Array | None
) -> tuple[LogSumExpStats, Any]:
    """Return the statistics, and any work done ahead, which `linear_logsumexp_bwd` gets back.

    `expected_cotangent` is what that of each row's log-sum-exp will likely be, up to a factor.
    """
    return fwd_in_class_blocks(backend, head, classes_per_block(head)), None


def fwd_in_class_blocks(backend: Backend, head: Head, size: int) -> LogSumExpStats:
    blocks = ClassBlocks(backend, head, size)

    def step(sums: tuple[Array, ...], start: Array) -> tuple[Any, None]:
        return run_formula(backend, _absorb, *sums, *blocks.logits(start), head.labels), None

    zeros = jnp.zeros_like(head.labels, upcast(head.rows).dtype)
    lowest = zeros + np.finfo(zeros.dtype).min  # Not -inf, which a block of -inf would make NaN.
    return LogSumExpStats(*lax.scan(step, (lowest, zeros, zeros), blocks.starts)[0])


def _logit_grads(xp: Namespace, logits: XpArray, classes: XpArray, *per_row: XpArray) -> XpArray:
    labels, row_max, row_sum, dlog_total, dpicked = (each[:, None] for each in per_row)
    weights = xp.where(classes < 0, 0, xp.exp(logits - row_max))
    row_sum = xp.where(row_sum == 0, 1, row_sum)  # A bias of -inf may hide a device's classes.
    return dlog_total / row_sum * weights + xp.where(classes == labels, dpicked, 0)


@Kernel
def linear_logsumexp_bwd(
    backend: Backend,
    precomputed: Any,
    head: Head,
    stats: LogSumExpStats,
    cotangents: tuple[Array, Array],
) -> HeadGrads:
    """The gradients of the head, for the cotangents of the log-sum-exp and the target's logit."""
    return bwd_in_class_blocks(backend, head, stats, cotangents, classes_per_block(head))


def bwd_in_class_blocks(
    backend: Backend, head: Head, stats: LogSumExpStats, cotangents: tuple[Array, Array], size: int
) -> HeadGrads:
    blocks, per_row = ClassBlocks(backend, head, size), (head.labels, stats.row_max, stats.row_sum)

    def step(grads: HeadGrads, start: Array) -> tuple[HeadGrads, None]:
        dlogits = run_formula(backend, _logit_grads, *blocks.logits(start), *per_row, *cotangents)
        return blocks.with_grads(grads, dlogits, start), None

    (drows, dtable, dbias), _ = lax.scan(step, blocks.zero_grads(), blocks.starts)
    return drows.astype(head.rows.dtype), dtable, dbias


@Kernel
def linear_logsumexp_with_grads(
    backend: Backend, head: Head, cotangent: Array
) -> tuple[LogSumExpStats, HeadGrads]:
    """The statistics and the log-sum-exp's gradients, for a `linear_logsumexp_fwd` to work ahead.

    The rows' gradient is for cotangents of 1, and those of the table and bias for `cotangent`.
    All are in at least float32.
    """
    return with_grads_of_classes(backend, head, cotangent, len(head.table))


def with_grads_of_classes(
    backend: Backend, head: Head, cotangent: Array, classes: int
) -> tuple[LogSumExpStats, HeadGrads]:
    """As above, for a table and a bias that may be padded. Their gradients are not."""
    rows, table, bias, labels = head
    logits = Logits(matmul_nt(backend, rows, table), bias, labels, Static(classes))
    stats, weights = softmax_weights(backend, logits)
    share = cotangent / stats.row_sum
    shares = (share[:, None] * rows).astype(rows.dtype)
    drows = upcast(matmul(backend, weights, table))
    dtable = upcast(matmul(backend, weights.T, shares)[:classes])
    # The target's term all but cancels against its logit's, so it must not be rounded.
    target = jnp.exp(stats.picked - stats.row_max)
    drows += target[:, None] * table[labels]
    dtable = dtable.at[labels].add((target * share)[:, None] * rows)
    dbias = None
    if bias is not None:
        others = jnp.matmul(share.astype(rows.dtype), weights, preferred_element_type=share.dtype)
        dbias = others[:classes].at[labels].add(target * share)
    return stats, (drows / stats.row_sum[:, None], dtable, dbias)


@Kernel
def softmax_weights(backend: Backend, logits: Logits) -> tuple[LogSumExpStats, Array]:
    """Return the statistics, and `exp(logit - row_max)` in the products' dtype.

    The weights are 0 at each row's target, and in the padding.
    """
    at = lax.iota(jnp.int32, logits.products.shape[1])
    wide = add_bias(backend, upcast(logits.products), logits.bias)
    if logits.classes.value < len(at):
        wide = jnp.where(at < logits.classes.value, wide, -jnp.inf)
    row_max = lax.stop_gradient(wide.max(1))
    weights = jnp.exp(wide - row_max[:, None])
    picked = jnp.take_along_axis(wide, logits.labels[:, None], 1, mode="clip")[:, 0]
    others = jnp.where(at == logits.labels[:, None], 0, weights).astype(logits.products.dtype)
    return LogSumExpStats(row_max, weights.sum(1), picked), others
