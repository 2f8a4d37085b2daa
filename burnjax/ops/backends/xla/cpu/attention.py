"""Attention, a block of queries at a time, so that the scores stay in the cache.

Each block runs the plain kernel on whole rows of scores, so every option works here too. Memory
grows with the length, and not with its square. Under a causal mask the queries fall into a few
stages, each of which leaves out the keys that none of its queries can see.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.cpu.tiling import BLOCK_BYTES, is_static_f32_or_f64, over_blocks
from burnjax.ops.base import kernels
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.attention import AttentionGrads, AttentionInputs, AttentionOutputs
from burnjax.ops.base.kernels.kernel import block_size

_QUERIES_PER_BLOCK = 512  # Each block reads all the keys, and adds to all their gradients.
_MIN_QUERIES_PER_STAGE = 256
_MAX_STAGES = 4  # Each is compiled apart. Four leave 5 / 8 of the work, and no number under half.


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    return is_static_f32_or_f64(inputs.query, inputs.key, inputs.value)


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    batch, _heads, queries, width = inputs.query.shape
    # With fewer queries, copying the keys and values costs more than the scores do.
    return queries >= 4 * width and batch * _score_bytes(inputs) > 2 * BLOCK_BYTES


def _score_bytes(inputs: AttentionInputs) -> int:
    """For one row of the batch."""
    return math.prod(inputs.query.shape[1:3]) * inputs.key.shape[2] * inputs.query.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _Block:
    """Along the key heads and the queries, where a block starts and how far it reaches."""

    first_head: Any
    heads: int
    sharing: int  # Query heads for each key head.
    first_query: Any
    queries: int
    keys: int

    def _box(self, name: str, shape: tuple[int, ...]) -> tuple[list[Any], list[int]]:
        heads = (self.first_head * self.sharing, self.heads * self.sharing)
        spans = {1: heads, 2: (self.first_query, self.queries)}
        if name in ("key", "value"):
            spans = {1: (self.first_head, self.heads), 2: (0, self.keys)}
        elif name in ("mask", "bias"):
            spans[3] = (0, self.keys)
        spans = {dim: span for dim, span in spans.items() if dim < len(shape) and shape[dim] > 1}
        variables = [spans.get(dim, (0, size)) for dim, size in enumerate(shape)]
        return [jnp.int32(start) for start, _ in variables], [size for _, size in variables]

    def cut(self, name: str, x: Any) -> Any:
        return x if x is None or x.ndim < 4 else lax.dynamic_slice(x, *self._box(name, x.shape))

    def write(self, name: str, whole: Any, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._box(name, whole.shape)[0])


def _stages(backend: Backend, inputs: AttentionInputs) -> Iterator[tuple[int, int, int]]:
    """Yield each stage's first query, its end, and how many keys it can see."""
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    stages = -(-queries // block_size(backend, _MIN_QUERIES_PER_STAGE))
    count = 1 if inputs.last_key is None else min(stages, _MAX_STAGES)
    for start, end in itertools.pairwise(queries * at // count for at in range(count + 1)):
        yield start, end, keys if end == queries else max(end + keys - queries, 1)


def _over_queries(
    backend: Backend,
    inputs: AttentionInputs,
    carry: Any,
    visit: Callable[[Any, _Block, Array], Any],
) -> Any:
    """Call `visit(carry, block, is_new)`, where `is_new` is false if blocks overlap."""
    batch, key_heads = inputs.key.shape[:2]
    sharing = inputs.query.shape[1] // key_heads
    for start, end, keys in _stages(backend, inputs):
        room = BLOCK_BYTES // (batch * sharing * keys * inputs.query.dtype.itemsize)
        room, fewest = block_size(backend, room), block_size(backend, _QUERIES_PER_BLOCK)
        blocks = -(-(end - start) // max(room // key_heads, fewest))
        queries = -(-(end - start) // blocks)
        heads = max(n for n in range(1, max(room // queries, 1) + 1) if key_heads % n == 0)
        corners = list(itertools.product(range(0, key_heads, heads), range(start, end, queries)))
        shape = _Block(0, heads, sharing, 0, queries, keys)

        def step(
            carry: Any, corner: Any, shape: _Block = shape, end: int = end
        ) -> tuple[Any, None]:
            first = jnp.minimum(corner[1], end - shape.queries)
            block = dataclasses.replace(shape, first_head=corner[0], first_query=first)
            return visit(
                carry, block, first + jnp.arange(shape.queries)[:, None] >= corner[1]
            ), None

        carry, _ = lax.scan(step, carry, np.array(corners, np.int32))
    return carry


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


def _is_by_row(x: Array | None, inputs: AttentionInputs) -> bool:
    return x is not None and x.ndim == 4 and len(x) == len(inputs.query)


def _cut(block: _Block, inputs: AttentionInputs) -> AttentionInputs:
    return AttentionInputs._make(map(block.cut, inputs._fields, inputs))


def fwd(backend: Backend, inputs: AttentionInputs, quiet: bool) -> AttentionOutputs:
    def rows(inputs: AttentionInputs, query: Array) -> tuple[AttentionOutputs, None]:
        def visit(whole: AttentionOutputs, block: _Block, is_new: Array) -> AttentionOutputs:
            return AttentionOutputs._make(
                map(
                    block.write,
                    whole._fields,
                    whole,
                    kernels.attention_fwd.plain(backend, _cut(block, inputs), quiet),
                )
            )

        widths = inputs.value.shape[3], 1, 1
        empty = (jnp.broadcast_to(dependent_zero(query), (*query.shape[:3], n)) for n in widths)
        return _over_queries(backend, inputs, AttentionOutputs._make(empty), visit), None

    attended: AttentionOutputs = _over_batch(backend, rows, inputs, inputs.query)[0]
    return attended


def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    is_by_row = [_is_by_row(x, inputs) for x in inputs[: len(AttentionGrads._fields)]]

    def rows(
        inputs: AttentionInputs, dy: Array, saved: AttentionOutputs
    ) -> tuple[list[Any], list[Any]]:
        def visit(sums: AttentionGrads, block: _Block, is_new: Array) -> AttentionGrads:
            part = AttentionOutputs._make(map(block.cut, saved._fields, saved))
            # A row of zeros that fills up the batch has a total of 0.
            part = part._replace(row_sum=jnp.where(part.row_sum == 0, 1, part.row_sum))
            terms = kernels.attention_bwd.plain(
                backend, _cut(block, inputs), part, jnp.where(is_new, block.cut("y", dy), 0)
            )
            return AttentionGrads._make(
                None if term is None else block.write(name, total, block.cut(name, total) + term)
                for name, total, term in zip(sums._fields, sums, terms, strict=True)
            )

        zero, varied = dependent_zero(dy), AttentionGrads._make(inputs[: len(is_by_row)])
        zeros = jax.tree.map(lambda x: jnp.broadcast_to(zero, x.shape), varied)
        pairs = list(zip(_over_queries(backend, inputs, zeros, visit), is_by_row, strict=True))
        return [x if own else None for x, own in pairs], [None if own else x for x, own in pairs]

    joined, added = _over_batch(backend, rows, inputs, dy, saved)
    return AttentionGrads._make(b if a is None else a for a, b in zip(joined, added, strict=True))
