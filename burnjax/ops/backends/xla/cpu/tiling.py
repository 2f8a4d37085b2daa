"""Blocks of the batch that are small enough for their work to stay in the cache."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static, over_rows
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.kernels.convolution import Shaped

BLOCK_BYTES = 2 * 2**20


def is_static_f32_or_f64(*arrays: Shaped) -> bool:
    return is_static(*arrays) and all(x.dtype in (jnp.float32, jnp.float64) for x in arrays)


def over_blocks(
    backend: Backend,
    kernel: Callable[..., tuple[Any, Any]],
    batched: Sequence[Any],
    shared: Sequence[Any] = (),
    *,
    prepare: Callable[..., Sequence[Any]] | None = None,
    bytes_per_row: int,
    block_bytes: int = BLOCK_BYTES,
) -> tuple[Any, Any]:
    """As `over_rows`. What `prepare` adds its zero to is not computed before `batched[0]` is."""
    rows = block_bytes // bytes_per_row
    return over_rows(
        backend, kernel, batched, shared, max_rows=rows, prepare=prepare, zero_of=dependent_zero
    )
