"""A linear layer's log-sum-exp with its gradients, a few rows at a time."""

import functools

from burnjax.ops.backends.xla import precomputed_grads
from burnjax.ops.backends.xla.cpu.tiling import over_blocks

ROWS_PER_BLOCK = 256

with_grads = functools.partial(
    precomputed_grads.in_row_blocks,
    loop=functools.partial(over_blocks, bytes_per_row=1, block_bytes=ROWS_PER_BLOCK),
)
