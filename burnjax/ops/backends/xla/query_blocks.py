"""Attention, a block of queries at a time.

Each block runs the plain kernel on whole rows of scores, so every option works here too. Memory
grows with the length, and not with its square. Under a causal mask the queries fall into a few
stages, each of which leaves out the keys that none of its queries can see. Under a window, each
block reads only the keys around it, so that time is linear too.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import zero_like
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.attention import (
    AttentionGrads,
    AttentionInputs,
    AttentionOutputs,
)
from burnjax.ops.base.kernels.kernel import block_size

_MIN_QUERIES_PER_STAGE = 256
_MAX_STAGES = 4  # Each is compiled apart. Four leave 5 / 8 of the work, and no number under half.


@dataclasses.dataclass(frozen=True)
class _Block:
    """Where a block starts and how far it reaches, along the key heads, queries and keys."""

    first_head: Any
    heads: int
    sharing: int  # Query heads for each key head.
    first_query: Any
    queries: int
    first_key: Any
    keys: int

    def _box(self, name: str, shape: tuple[int, ...]) -> tuple[list[Any], list[int]]:
        heads = (self.first_head * self.sharing, self.heads * self.sharing)
        spans = {1: heads, 2: (self.first_query, self.queries)}
        if name in ("key", "value"):
            spans = {1: (self.first_head, self.heads), 2: (self.first_key, self.keys)}
        elif name in ("mask", "bias", "column"):
            spans[3] = (self.first_key, self.keys)
        spans = {dim: span for dim, span in spans.items() if dim < len(shape) and shape[dim] > 1}
        variables = [spans.get(dim, (0, size)) for dim, size in enumerate(shape)]
        return [jnp.int32(start) for start, _ in variables], [size for _, size in variables]

    def cut(self, name: str, x: Any) -> Any:
        return lax.dynamic_slice(x, *self._box(name, x.shape)) if has_four_dims(x) else x

    def write(self, name: str, whole: Any, part: Array) -> Array:
        return lax.dynamic_update_slice(whole, part, self._box(name, whole.shape)[0])


def has_four_dims(x: Any) -> bool:
    return getattr(x, "ndim", 0) == 4


def _stages(
    backend: Backend, inputs: AttentionInputs, is_causal: bool
) -> Iterator[tuple[int, int, int]]:
    """Yield each stage's first query, its end, and how many keys it can see."""
    queries, keys = inputs.query.shape[2], inputs.key.shape[2]
    stages = -(-queries // block_size(backend, _MIN_QUERIES_PER_STAGE))
    count = min(stages, _MAX_STAGES) if is_causal else 1
    for start, end in itertools.pairwise(queries * at // count for at in range(count + 1)):
        yield start, end, keys if end == queries else max(end + keys - queries, 1)


def _cut(block: _Block, inputs: AttentionInputs) -> AttentionInputs:
    return AttentionInputs._make(map(block.cut, inputs._fields, inputs))


@dataclasses.dataclass(frozen=True)
class QueryBlocks:
    """The two passes, in blocks of a platform's size. Wrap each in `in_float32`."""

    score_bytes: int
    min_queries: int  # Each block reads all the keys, and adds to all their gradients.
    splits_heads: bool = False  # Where even `min_queries` of all the heads take more bytes.
    zero_of: Callable[[Array], Array] = zero_like

    def _shapes(self, backend: Backend, inputs: AttentionInputs) -> Iterator[tuple[_Block, int]]:
        """Yield the first block of each stage, and the stage's end."""
        options = inputs.options
        batch, key_heads, all_keys = inputs.key.shape[:3]
        sharing, fewest = inputs.query.shape[1] // key_heads, block_size(backend, self.min_queries)
        # How many more keys than queries a block sees.
        reach = (options.window - 1) * (2 - options.is_causal) if options.window else all_keys
        longest = max(fewest, reach)  # Or else most of a block's scores lie outside the window.
        slides = longest + reach < all_keys
        for start, end, keys in _stages(backend, inputs, options.is_causal and not slides):
            keys = min(keys, longest + reach)
            room = self.score_bytes // (batch * sharing * keys * inputs.query.dtype.itemsize)
            room = block_size(backend, room)
            most = max(room // key_heads, fewest)
            blocks = -(-(end - start) // (min(most, longest) if slides else most))
            queries = -(-(end - start) // blocks)
            most = max(room // queries, 1) if self.splits_heads else key_heads
            heads = max(n for n in range(1, min(most, key_heads) + 1) if key_heads % n == 0)
            yield _Block(0, heads, sharing, start, queries, 0, min(keys, queries + reach)), end

    def _over_queries(
        self,
        backend: Backend,
        inputs: AttentionInputs,
        carry: Any,
        visit: Callable[[Any, _Block, Array], Any],
    ) -> Any:
        """Call `visit(carry, block, is_new)`, where `is_new` is false if blocks overlap."""
        (key_heads, keys), options = inputs.key.shape[1:3], inputs.options
        for shape, end in self._shapes(backend, inputs):

            def step(
                carry: Any, corner: Any, shape: _Block = shape, end: int = end
            ) -> tuple[Any, None]:
                first = jnp.minimum(corner[1], end - shape.queries)
                is_new = first + jnp.arange(shape.queries)[:, None] >= corner[1]
                block = dataclasses.replace(shape, first_head=corner[0], first_query=first)
                if options.window:  # Its keys end where those of its last query do.
                    ahead = 0 if options.is_causal else options.window - 1
                    key_end = first + shape.queries + keys - inputs.query.shape[2] + ahead
                    first_key = jnp.clip(key_end - shape.keys, 0, keys - shape.keys)
                    block = dataclasses.replace(block, first_key=first_key)
                return visit(carry, block, is_new), None

            firsts = range(shape.first_query, end, shape.queries)
            corners = list(itertools.product(range(0, key_heads, shape.heads), firsts))
            carry, _ = lax.scan(step, carry, np.array(corners, np.int32))
        return carry

    def fwd(self, backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
        def visit(whole: AttentionOutputs, block: _Block, is_new: Array) -> AttentionOutputs:
            part = kernels.attention_fwd.plain(backend, _cut(block, inputs))
            return AttentionOutputs._make(map(block.write, whole._fields, whole, part))

        zero, rows = self.zero_of(inputs.query), inputs.query.shape[:3]
        empty = (jnp.broadcast_to(zero, (*rows, n)) for n in (inputs.value.shape[3], 1, 1))
        return AttentionOutputs._make(
            self._over_queries(backend, inputs, AttentionOutputs._make(empty), visit)
        )

    def bwd(
        self, backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
    ) -> AttentionGrads:
        def visit(sums: AttentionGrads, block: _Block, is_new: Array) -> AttentionGrads:
            part = AttentionOutputs._make(map(block.cut, saved._fields, saved))
            # A row of zeros that fills up the batch has a total of 0.
            part = part._replace(row_sum=jnp.where(part.row_sum == 0, 1, part.row_sum))
            cotangent = jnp.where(is_new, block.cut("y", dy), 0)
            terms = kernels.attention_bwd.plain(backend, _cut(block, inputs), part, cotangent)
            return AttentionGrads._make(
                None if term is None else block.write(name, total, block.cut(name, total) + term)
                for name, total, term in zip(sums._fields, sums, terms, strict=True)
            )

        zero = self.zero_of(dy)
        varied = AttentionGrads._make(inputs[: len(AttentionGrads._fields)])
        zeros = jax.tree.map(lambda x: jnp.broadcast_to(zero, x.shape), varied)
        return AttentionGrads._make(self._over_queries(backend, inputs, zeros, visit))
