"""Keeping XLA from computing a value long before it is needed.

On a CPU, XLA runs each step as soon as its inputs exist, and drops `optimization_barrier` before
it decides. So a large value of the backward pass that needs no cotangent would be made during the
forward pass, and held until then.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.named_scope("dependent_zero")
def dependent_zero(x: Array) -> Array:
    """Return a zero that XLA cannot know before it has `x`, whatever `x` holds."""
    first = lax.stop_gradient(x[(slice(1),) * x.ndim]).sum()
    return jnp.where(first > first + 1, 1, 0).astype(x.dtype)


def barrier(arrays: Sequence[Array], *until: Array) -> list[Array]:
    """Return `arrays`, from which XLA computes nothing before `until`, and reuses nothing."""

    def on_cpu() -> list[Array]:
        zero = sum(map(dependent_zero, until), jnp.zeros(()))
        return [x + zero.astype(x.dtype) for x in arrays]

    def elsewhere() -> list[Array]:
        return list(lax.optimization_barrier((arrays, until))[0])

    held: list[Array] = lax.platform_dependent(cpu=on_cpu, default=elsewhere)
    return held
