"""Max pooling that keeps only its winners for the backward pass."""

from typing import Any

from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base import kernels


def fwd(backend: Backend, *args: Any) -> tuple[Array, Array]:
    """Left alone, XLA finds the winners in the backward pass, and keeps the input for that."""
    both: tuple[Array, Array] = lax.optimization_barrier(
        kernels.window_max_fwd.plain(backend, *args)
    )
    return both
