"""A linear layer's log-sum-exp, with its gradients."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.cpu.cross_entropy import ROWS_PER_BLOCK
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.kernels.cross_entropy import Head, HeadGrads, LogSumExpStats
from burnjax.ops.base.kernels.kernel import block_size


def supports(head: Head, cotangent: Array) -> bool:
    return can_run(head.rows, head.table, head.bias, cotangent)


def run(
    backend: Backend, head: Head, cotangent: Array, used: Any = None
) -> tuple[LogSumExpStats, HeadGrads]:
    rows, table, bias, labels = head
    wanted = used[1] if used else (True, True, bias is not None)
    grads = [x.shape if x is not None and y else None for x, y in zip(head, wanted, strict=False)]
    # Blocks of nearly one size, in whole vectors.
    width = 16 * math.ceil(len(rows) / math.ceil(len(rows) / ROWS_PER_BLOCK) / 16)
    block = block_size(backend, width)
    workspace = (len(table), 16 * math.ceil(block / 16)) if any(wanted) else None
    *stats, drows, dtable, dbias, _ = call(
        "linear_logsumexp",
        [rows, table, bias, labels.astype(jnp.int32), upcast(cotangent)],
        [*[labels.shape] * 3, *grads, workspace],
        [block],
        as_stored=[0, 1],
    )
    return LogSumExpStats(*stats), (drows, dtable, None if bias is None else dbias)
