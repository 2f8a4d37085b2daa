"""Keeping XLA from computing a value long before it is needed.

On a CPU, XLA runs each step as soon as its inputs exist, and drops `optimization_barrier` before
it decides. So a large value of the backward pass that needs no cotangent would be made during the
forward pass, and held until then.
"""

import jax.numpy as jnp
from jax import Array, lax


def dependent_zero(x: Array) -> Array:
    """Return a zero that XLA cannot know before it has `x`, whatever `x` holds."""
    first = lax.stop_gradient(x[(slice(1),) * x.ndim]).sum()
    return jnp.where(first > first + 1, 1, 0).astype(x.dtype)
