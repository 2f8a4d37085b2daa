"""A linear layer's log-sum-exp, in blocks that fill the device."""

import functools
import math
from typing import Any

from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static, over_rows
from burnjax.ops.backends.xla.precomputed_grads import in_row_blocks
from burnjax.ops.base.kernels.cross_entropy import (
    FEW_LOGITS,
    Head,
    HeadGrads,
    LogSumExpStats,
    bwd_in_class_blocks,
    fwd_in_class_blocks,
)

_BLOCK_BYTES = 2**28  # Of logits. A pass holds about two such arrays.
_ALIGNMENT = 128  # cuBLAS is slow on other sizes, and XLA would copy the logits to pad them.


def _logits_per_block(head: Head) -> int:
    return _BLOCK_BYTES // head.rows.dtype.itemsize


def _classes_per_block(head: Head) -> int:
    rows, classes = len(head.rows), len(head.table)
    even = classes / math.ceil(rows * classes / _logits_per_block(head))
    return min(_ALIGNMENT * math.ceil(even / _ALIGNMENT), classes)


def is_faster(head: Head, *_: Any) -> bool:
    return len(head.rows) * len(head.table) > FEW_LOGITS


def supports(head: Head, *_: Any) -> bool:
    return is_static(head.rows, head.table)


def fwd(backend: Backend, head: Head, *_: Any) -> tuple[LogSumExpStats, None]:
    return fwd_in_class_blocks(backend, head, _classes_per_block(head)), None


def supports_bwd(precomputed: Any, head: Head, *_: Any) -> bool:
    return supports(head)


def is_faster_bwd(precomputed: Any, head: Head, *_: Any) -> bool:
    return is_faster(head)


def bwd(
    backend: Backend, precomputed: Any, head: Head, stats: LogSumExpStats, cotangents: Any
) -> HeadGrads:
    rows, _ = lax.optimization_barrier((head.rows, cotangents))  # Or XLA may keep the logits.
    size = _classes_per_block(head)
    return bwd_in_class_blocks(backend, head._replace(rows=rows), stats, cotangents, size)


def with_grads(
    backend: Backend, head: Head, cotangent: Array, block_bytes: int = _BLOCK_BYTES
) -> tuple[LogSumExpStats, Any]:
    max_rows = block_bytes // (len(head.table) * head.rows.dtype.itemsize)
    loop = functools.partial(over_rows, max_rows=max_rows)
    return in_row_blocks(backend, head, cotangent, loop, _ALIGNMENT)
