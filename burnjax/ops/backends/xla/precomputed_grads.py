"""The gradients of a linear layer's log-sum-exp, formed while the forward pass has the logits.

That spares the backward pass from making the logits again: one matrix product of four. The
weight's gradient sums over the rows, so it needs each row's cotangent before that exists. The
caller guesses these up to a common factor, and a wrong guess costs only time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.cross_entropy import (
    FEW_LOGITS,
    Head,
    HeadGrads,
    LogSumExpStats,
    with_grads_of_classes,
)
from burnjax.ops.base.primitive import allow_promotion
from burnjax.ops.base.windows import pad_dim

_MIN_ROWS = 1024


class PrecomputedGrads(NamedTuple):
    expected_cotangent: Array
    drows: Array  # For cotangents of 1.
    dtable: Array  # For the guessed ones, like `dbias`.
    dbias: Array | None


def supports(head: Head, expected_cotangent: Array | None) -> bool:
    """In float16, the gradients would underflow without the loss scale, which is not known yet."""
    is_wide_ranging = head.rows.dtype != jnp.float16
    return expected_cotangent is not None and is_wide_ranging and is_static(head.rows, head.table)


def is_faster(head: Head, expected_cotangent: Array | None) -> bool:
    rows, classes = len(head.rows), len(head.table)
    return rows >= _MIN_ROWS and rows * classes > FEW_LOGITS


def fwd(
    backend: Backend, head: Head, expected_cotangent: Array
) -> tuple[LogSumExpStats, PrecomputedGrads]:
    stats, grads = kernels.linear_logsumexp_with_grads(backend, head, expected_cotangent)
    return stats, PrecomputedGrads(expected_cotangent, *grads)


def in_row_blocks(
    backend: Backend,
    head: Head,
    cotangent: Array,
    loop: Callable[..., tuple[Any, Any]],
    alignment: int = 1,
) -> tuple[LogSumExpStats, Any]:
    """`linear_logsumexp_with_grads`, where `loop` is `over_rows` with a platform's block size.

    The classes are padded to a multiple of `alignment`.
    """
    classes = len(head.table)

    def block(rows: Array, labels: Array, cotangent: Array, table: Array, bias: Array) -> Any:
        part = Head(rows, table, bias, labels)
        stats, (drows, *sums) = with_grads_of_classes(backend, part, cotangent, classes)
        return (stats, drows), sums

    shared = jax.tree.map(
        lambda x: pad_dim(x, 0, 0, 0, -classes % alignment), [head.table, head.bias]
    )
    (stats, drows), sums = loop(backend, block, [head.rows, head.labels, cotangent], shared)
    return stats, (drows, *sums)


def supports_bwd(precomputed: Any, *_: Any) -> bool:
    return isinstance(precomputed, PrecomputedGrads)


def bwd(backend: Backend, precomputed: PrecomputedGrads, *args: Any) -> HeadGrads:
    plain = functools.partial(kernels.linear_logsumexp_bwd, backend, None)
    grads = _finish(plain, lax.stop_gradient(precomputed), *lax.stop_gradient(args))
    # One by one, so that JAX can see which gradients nothing reads.
    drows, dtable, dbias = (_as_result(plain, at, x, args) for at, x in enumerate(grads))
    return drows, dtable, dbias


def _finish(
    plain: Callable[..., HeadGrads],
    precomputed: PrecomputedGrads,
    head: Head,
    stats: LogSumExpStats,
    cotangents: Any,
) -> HeadGrads:
    dlog_total, dpicked = cotangents
    factor = (dlog_total.max() + dlog_total.min()) / (
        precomputed.expected_cotangent.max() + precomputed.expected_cotangent.min()
    )
    rounding = 4 * np.finfo(factor.dtype).eps * abs(dlog_total)
    was_right = (abs(dlog_total - factor * precomputed.expected_cotangent) <= rounding).all()

    def scaled() -> Any:
        dtable = (factor * precomputed.dtable).at[head.labels].add(dpicked[:, None] * head.rows)
        dbias = (
            None
            if precomputed.dbias is None
            else (factor * precomputed.dbias).at[head.labels].add(dpicked)
        )
        return jax.tree.map(_cast_like, (dtable, dbias), head[1:3])

    @jax.named_scope("wrong_guess")
    def recomputed() -> Any:
        return plain(head, stats, cotangents)[1:]

    # The rows' gradient needs no guess, so under a frozen weight a wrong one costs nothing.
    drows = dlog_total[:, None] * precomputed.drows + dpicked[:, None] * head.table[head.labels]
    dtable, dbias = lax.cond(was_right, scaled, recomputed)
    return _cast_like(drows, head.rows), dtable, dbias


def _cast_like(x: Array, like: Array) -> Array:
    return x.astype(like.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_result(plain: Callable[..., HeadGrads], at: int, value: Any, args: Any) -> Any:
    """Return `value`, which equals `plain(*args)[at]`, with the derivatives of that."""
    return value


@_as_result.defjvp
def _as_result_jvp(plain: Callable[..., HeadGrads], at: int, primals: Any, tangents: Any) -> Any:
    # A cotangent that moves leaves the guess, however right that was.
    with allow_promotion():
        return jax.jvp(lambda args: plain(*args)[at], primals[1:], tangents[1:])
