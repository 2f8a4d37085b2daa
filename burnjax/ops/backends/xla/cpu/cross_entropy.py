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

from burnjax.ops.backends.xla.cpu.tiling import is_static_f32_or_f64, over_blocks
from burnjax.ops.base.primitive import allow_promotion
from burnjax.ops.nn.linear_cross_entropy import FEW_LOGITS, Gradients, Head, LogSumExpStats

_ROWS_PER_BLOCK = 256
_MIN_BLOCKS = 4


class PrecomputedGrads(NamedTuple):
    expected_cotangent: Array
    drows: Array  # For cotangents of 1.
    dtable: Array  # For the guessed ones, like `dbias`.
    dbias: Array | None


def supports(head: Head) -> bool:
    return (
        is_static_f32_or_f64(head.rows, head.table)
        and len(head.rows) >= _MIN_BLOCKS * _ROWS_PER_BLOCK
        and len(head.rows) * len(head.table) > FEW_LOGITS
    )


def summarize(head: Head, expected_cotangent: Array) -> tuple[LogSumExpStats, PrecomputedGrads]:
    def block(
        rows: Array, labels: Array, expected_cotangent: Array, table: Array, bias: Array | None
    ) -> Any:
        logits = jnp.einsum("rf,cf->rc", rows, table)
        logits = logits if bias is None else logits + bias
        row_max = lax.stop_gradient(logits.max(1))
        weights = jnp.exp(logits - row_max[:, None])
        total = weights.sum(1)
        picked = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
        share = expected_cotangent / total
        sums = weights.T @ (share[:, None] * rows), None if bias is None else share @ weights
        return (LogSumExpStats(row_max, total, picked), weights @ table / total[:, None]), sums

    batched, shared = [head.rows, head.labels, expected_cotangent], [head.table, head.bias]
    (summary, drows), sums = over_blocks(
        block, batched, shared, bytes_per_row=1, block_bytes=_ROWS_PER_BLOCK
    )
    return summary, PrecomputedGrads(expected_cotangent, drows, *sums)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def grads(
    plain: Callable[..., Gradients],
    early: PrecomputedGrads,
    head: Head,
    summary: LogSumExpStats,
    cotangents: Any,
) -> Gradients:
    dlog_total, dpicked = cotangents
    factor = (dlog_total.max() + dlog_total.min()) / (
        early.expected_cotangent.max() + early.expected_cotangent.min()
    )
    rounding = 4 * np.finfo(factor.dtype).eps * abs(dlog_total)
    was_right = (abs(dlog_total - factor * early.expected_cotangent) <= rounding).all()

    def finish() -> Gradients:
        drows = dlog_total[:, None] * early.drows + dpicked[:, None] * head.table[head.labels]
        dtable = (factor * early.dtable).at[head.labels].add(dpicked[:, None] * head.rows)
        dbias = None if early.dbias is None else (factor * early.dbias).at[head.labels].add(dpicked)
        return drows, dtable, dbias

    chosen: Gradients = lax.cond(was_right, finish, lambda: plain(head, summary, cotangents))
    return chosen


@grads.defjvp
def _grads_jvp(plain: Callable[..., Gradients], primals: Any, tangents: Any) -> Any:
    # A cotangent that moves leaves the guess, however right that was.
    with allow_promotion():
        return jax.jvp(plain, primals[1:], tangents[1:])
