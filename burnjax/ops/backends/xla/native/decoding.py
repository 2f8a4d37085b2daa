"""Decoding: a few rows meet each weight or cached key once, so memory sets the pace."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.kernels.attention import AttentionInputs, AttentionOutputs

_MAX_ROWS, _MAX_QUANTIZED_ROWS, _MIN_WEIGHTS = 15, 64, 2**14
_MAX_QUERIES = 3
_WIDEST_VECTOR = 16


def is_matmul_faster(x: Array, weight: Array) -> bool:
    return len(x) <= _MAX_ROWS and weight.size >= _MIN_WEIGHTS and x.shape[1] >= 64


def matmul_nt(backend: Backend, x: Array, weight: Array) -> Array:
    return call("gemv", [x, weight], [(len(x), len(weight))])[0]


def supports_quantized(x: Array, data: Array, scale: Array) -> bool:
    return is_static(data) and data.shape[2] % _WIDEST_VECTOR == 0 and can_run(x, scale)


def is_quantized_faster(x: Array, data: Array, scale: Array) -> bool:
    return len(x) <= _MAX_QUANTIZED_ROWS


def quantized_matmul(backend: Backend, x: Array, data: Array, scale: Array) -> Array:
    bits = 8 if data.dtype == jnp.int8 else 4
    return call(f"gemv_{bits}bit", [x, data, scale], [(len(x), len(data))])[0]


def supports_attention(inputs: AttentionInputs, quiet: bool, *_: Any) -> bool:
    has_extras = any(x is not None for x in (inputs.bias, inputs.softcap, inputs.dropout_key))
    return not (quiet or has_extras) and can_run(*inputs[:3])


def is_attention_faster(inputs: AttentionInputs, *_: Any) -> bool:
    return inputs.query.shape[2] <= _MAX_QUERIES


def attention_fwd(backend: Backend, inputs: AttentionInputs, *_: Any) -> AttentionOutputs:
    rows, keys = inputs.query.shape[:3], inputs.key.shape[2]
    hidden = jnp.broadcast_to(False if inputs.mask is None else inputs.mask, (*rows, keys))
    if inputs.last_key is not None:
        hidden |= jnp.arange(keys) > inputs.last_key
    shapes = [(*rows, inputs.value.shape[3]), *[(*rows, 1)] * 2]
    return AttentionOutputs(*call("attention_decode", [*inputs[:3], hidden], shapes))
