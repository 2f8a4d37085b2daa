"""LayerNorm in the form that XLA fuses with the residual connection, as it does a plain RMSNorm.

The forward pass sums while it adds the residual, and writes no normalized copy of its input. The
backward pass sums the gradients of `gamma` and `beta` while it writes that of the input.
"""

from typing import Any

from jax import Array, lax

from burnjax.core import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.backends.xla.accelerator.batch_norm import channel_sums
from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.base import kernels


def supports_fwd(x: Array, gamma: Any, beta: Any, epsilon: Array, center: bool) -> bool:
    return center and is_static(x)


def fwd(
    backend: Backend,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    epsilon: Array,
    center: bool,
) -> tuple[Array, tuple[Array, ...]]:
    def normalized(mean: Array, rounding: Array, inverse_std: Array) -> Array:
        return (upcast(x) - mean - rounding) * inverse_std

    mean = upcast(x).mean(-1, keepdims=True)
    rounding, square = (((upcast(x) - mean) ** n).mean(-1, keepdims=True) for n in (1, 2))
    stats = mean, rounding, lax.rsqrt(square - rounding**2 + epsilon)
    y = normalized(*stats) if gamma is None else normalized(*stats) * gamma
    # Or XLA would keep the value that `y` is made of, and not compute it again where it is read.
    held = lax.optimization_barrier(stats)
    return (y if beta is None else y + beta).astype(x.dtype), (normalized(*held), held[2])


def supports_bwd(saved: tuple[Array, ...], gamma: Array | None, dy: Array, center: bool) -> bool:
    return center and gamma is not None and len(saved) == 2 and is_static(dy)


def bwd(
    backend: Backend, saved: tuple[Array, ...], gamma: Array | None, dy: Array, center: bool
) -> tuple[Array, Array, Array, Array]:
    dx, _, _, depsilon = kernels.layer_norm_bwd.plain(backend, saved, gamma, dy, center)
    dgamma, dbeta = channel_sums(upcast(dy) * saved[0], upcast(dy))
    return dx, dgamma.astype(dy.dtype), dbeta.astype(dy.dtype), depsilon
