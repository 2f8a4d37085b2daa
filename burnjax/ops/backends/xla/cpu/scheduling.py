"""Holding a value back from XLA's CPU scheduler."""

from jax import Array

from burnjax.core import Backend
from burnjax.ops.base.barrier import dependent_zero


def delay(backend: Backend, x: Array, until: Array) -> Array:
    return x + dependent_zero(until).astype(x.dtype)
