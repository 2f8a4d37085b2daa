"""Linear quantization to integers of 8 bits or more."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from burnjax.onnx.importer.registry import Flag, numpy_dtype, op


def _spread(values: Array, like: Array, axis: int, block_size: int) -> Array:
    """Make a scale or a zero point broadcast: it is for all, for each index or for each block."""
    if block_size:
        return jnp.take(values, jnp.arange(like.shape[axis]) // block_size, axis)
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def _divide(x: Array, divisor: Any) -> Array:
    """XLA would multiply by a constant's reciprocal, which moves a tie to the other level."""
    return x / jnp.where(jnp.isnan(x), x, divisor)


@op("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: Flag = 1,
    precision: Literal[0] = 0,
) -> Array:
    if zero is None:
        zero = jnp.zeros(scale.shape, numpy_dtype(output_dtype) if output_dtype else jnp.uint8)
    levels = jnp.round(_divide(x.astype(scale.dtype), _spread(scale, x, axis, block_size)))
    levels = levels.astype(jnp.float32) + _spread(zero, x, axis, block_size)
    limits = jnp.iinfo(zero.dtype)  # type: ignore[no-untyped-call]
    return levels.clip(limits.min, limits.max).astype(zero.dtype)


@op("DequantizeLinear", is_foldable=False)  # Folded, a weight would take four times the room.
def dequantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    levels = x.astype(jnp.int32) - (0 if zero is None else _spread(zero, x, axis, block_size))
    y = levels.astype(jnp.float32) * _spread(scale, x, axis, block_size)
    return y.astype(numpy_dtype(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(high == low, 1, _divide(high - low, 255))
    zero = jnp.round(-low / scale).clip(0, 255).astype(jnp.uint8)
    return quantize_linear(x, scale, zero), scale, zero


@op("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    a, b = a.astype(jnp.int32), b.astype(jnp.int32)
    if a_zero is not None:
        a -= a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero
    return a @ (b if b_zero is None else b - b_zero)
