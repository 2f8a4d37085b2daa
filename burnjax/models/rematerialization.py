"""Selective activation checkpointing: an accelerator computes cheap activations twice.

BatchNorm keeps its input for the backward pass, and the next convolution keeps the activation that
follows from it. That one is instead made again, by one elementwise kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from burnjax.core import lift

# What normalizing, ReLU and ReLU6 consist of. Any other primitive's result is saved.
_CHEAP = {
    *("add", "sub", "mul", "convert_element_type", "transpose", "reshape"),
    *("le", "lt", "gt", "ne", "and", "or", "not", "select_n"),
}


def recomputing_activations(layers: Callable[[Array], Array], x: Array) -> Array:
    """Return `layers(x)`. A CPU keeps all, since its native kernels give whole results."""
    if not isinstance(jnp.zeros(()) + 1, Tracer):  # Outside jit, each call would compile a branch.
        return layers(x)

    def by_platform(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
        checkpointed = jax.checkpoint(function, policy=_is_saved)
        return lambda x: lax.platform_dependent(x, cpu=function, default=checkpointed)

    return lift(by_platform, layers, x)


def _is_saved(primitive: Any, *inputs: Any, **params: Any) -> bool:
    if primitive.name == "broadcast_in_dim":
        return False
    return primitive.name not in _CHEAP or all(x.ndim < 3 for x in inputs)
