"""A bias's gradient, in the pass that writes the cotangent which it sums."""

from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base import kernels

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10}


def supports(x: Array) -> bool:
    return x.dtype.name in _MANTISSA_BITS


def run(backend: Backend, x: Array) -> Array:
    # Or XLA would sum the values from before their rounding, and write those out in float32.
    rounded = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=_MANTISSA_BITS[x.dtype.name])
    return kernels.channel_sum.plain(backend, rounded)
