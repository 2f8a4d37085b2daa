"""Attention in blocks of the batch, the heads and the queries, whose scores stay in the cache."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.cpu.tiling import BLOCK_BYTES, over_blocks
from burnjax.ops.backends.xla.query_blocks import QueryBlocks, has_four_dims
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.attention import (
    AttentionGrads,
    AttentionInputs,
    AttentionOutputs,
    in_float32,
)

_BLOCKS = QueryBlocks(BLOCK_BYTES, min_queries=512, splits_heads=True, zero_of=dependent_zero)


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    return is_static(inputs.query, inputs.key, inputs.value)


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    batch, _heads, queries, width = inputs.query.shape
    # With fewer queries, copying the keys and values costs more than the scores do.
    return queries >= 4 * width and batch * _score_bytes(inputs) > 2 * BLOCK_BYTES


def _score_bytes(inputs: AttentionInputs) -> int:
    """For one row of the batch."""
    scores = math.prod(inputs.query.shape[1:3]) * inputs.key.shape[2]
    return scores * max(inputs.query.dtype.itemsize, 4)


def _over_batch(
    backend: Backend, kernel: Callable[..., Any], inputs: AttentionInputs, *by_row: Any
) -> tuple[Any, Any]:
    """Call `kernel(inputs, *by_row)` on blocks of the batch."""
    fields = inputs._asdict()
    own = {name: x for name, x in fields.items() if _is_by_row(x, inputs)}
    shared = {name: x for name, x in fields.items() if name not in own}

    def block(first: Array, rest: Any, own: Any, shared: Any) -> Any:
        return kernel(AttentionInputs(**own, **shared), first, *rest)

    return over_blocks(
        backend, block, [by_row[0], by_row[1:], own], [shared], bytes_per_row=_score_bytes(inputs)
    )


def _is_by_row(x: Any, inputs: AttentionInputs) -> bool:
    return has_four_dims(x) and len(x) == len(inputs.query)


@in_float32
def fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    def rows(inputs: AttentionInputs, query: Array) -> tuple[AttentionOutputs, None]:
        return _BLOCKS.fwd(backend, inputs), None

    attended: AttentionOutputs = _over_batch(backend, rows, inputs, inputs.query)[0]
    return attended


@in_float32
def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    is_by_row = [_is_by_row(x, inputs) for x in inputs[: len(AttentionGrads._fields)]]

    def rows(inputs: AttentionInputs, dy: Array, saved: AttentionOutputs) -> tuple[Any, Any]:
        pairs = list(zip(_BLOCKS.bwd(backend, inputs, saved, dy), is_by_row, strict=True))
        return [x if own else None for x, own in pairs], [None if own else x for x, own in pairs]

    joined, added = _over_batch(backend, rows, inputs, dy, saved)
    return AttentionGrads._make(b if a is None else a for a, b in zip(joined, added, strict=True))
