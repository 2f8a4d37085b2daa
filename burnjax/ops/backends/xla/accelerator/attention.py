"""Attention in large blocks, whose products take the inputs' dtype and sum in float32."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.query_blocks import QueryBlocks
from burnjax.ops.base.kernels.attention import (
    AttentionGrads,
    AttentionInputs,
    AttentionOutputs,
    in_float32,
)

# Every block has the whole batch and all heads, so sharding either of those needs no gather.
_BLOCKS = QueryBlocks(score_bytes=2**27, min_queries=128)
_FEW_SCORES = 2**22


class _Products(Backend):
    def __init__(self, backend: Backend, dtype: DTypeLike) -> None:
        self._dtype, self.max_block_size = dtype, getattr(backend, "max_block_size", None)

    def matmul(self, x: Array, y: Array) -> Array:
        factors = x.astype(self._dtype), y.astype(self._dtype)
        return jnp.matmul(*factors, preferred_element_type=x.dtype)


def supports(inputs: AttentionInputs, *_: Any) -> bool:
    return is_static(inputs.query, inputs.key, inputs.value)


def is_faster(inputs: AttentionInputs, *_: Any) -> bool:
    scores = math.prod(inputs.query.shape[:3]) * inputs.key.shape[2]
    return inputs.query.dtype.itemsize == 2 or scores > _FEW_SCORES


def fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    return in_float32(_BLOCKS.fwd)(_Products(backend, inputs.query.dtype), inputs)


def bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
    # Without the barrier, XLA would keep the forward pass's scores and dropout mask for reuse.
    held = inputs.query, inputs.key, inputs.value, inputs.dropout_key, saved.y, dy
    query, key, value, dropout_key, y, _ = lax.optimization_barrier(held)
    inputs = inputs._replace(query=query, key=key, value=value, dropout_key=dropout_key)
    products = _Products(backend, query.dtype)
    return in_float32(_BLOCKS.bwd)(products, inputs, saved._replace(y=y), dy)
