"""A bias's gradient, in the pass that writes the cotangent which it sums."""

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base import kernels


def supports(x: Array) -> bool:
    return x.dtype in (jnp.bfloat16, jnp.float16)


def run(backend: Backend, x: Array) -> Array:
    # Or XLA would sum the values from before their rounding, and write those out in float32.
    rounded = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=jnp.finfo(x.dtype).nmant)
    return kernels.channel_sum.plain(backend, rounded)
