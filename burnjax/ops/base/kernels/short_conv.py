"""The short convolution of linear attention: causal, depthwise, and with the channels last."""

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.kernels.general import channel_sum, delay, run_formula
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.namespace import Namespace, XpArray


def _shifted(x: Array, lag: int) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (lag, -lag, 0), (0, 0, 0)])


def _within(x: Array, positions: Array | None, lag: int) -> Array:
    return x if positions is None else jnp.where(positions[..., None] >= lag, x, 0)


def _taps(x: Array, size: int, positions: Array | None) -> list[Array]:
    return [_within(_shifted(upcast(x), lag), positions, lag) for lag in reversed(range(size))]


def _weighted_sum(xp: Namespace, weight: XpArray, *taps: XpArray) -> XpArray:
    return sum(weight[at] * tap for at, tap in enumerate(taps))


def _silu(xp: Namespace, z: XpArray) -> XpArray:
    return z * xp.sigmoid(z)


def _silu_rule(xp: Namespace, z: XpArray, dy: XpArray) -> XpArray:
    sigmoid = xp.sigmoid(z)
    return dy * sigmoid * (1 + z * (1 - sigmoid))


@Kernel
def short_conv_fwd(backend: Backend, x: Array, weight: Array, positions: Array | None) -> Array:
    """Convolve `[batch, steps, channels]` with `[size, channels]`, and apply SiLU.

    The weight's last row meets the step itself. A step sees no more of those before it than its
    entry of the `[batch, steps]` positions.
    """
    z = run_formula(backend, _weighted_sum, upcast(weight), *_taps(x, len(weight), positions))
    y: Array = run_formula(backend, _silu, z)
    return y.astype(x.dtype)


@Kernel
def short_conv_bwd(
    backend: Backend, x: Array, weight: Array, positions: Array | None, dy: Array
) -> tuple[Array, Array]:
    """The gradients of `short_conv_fwd`, for `x` and the weight."""
    wide, taps = upcast(weight), _taps(delay(backend, x, dy), len(weight), positions)
    z = run_formula(backend, _weighted_sum, wide, *taps)
    dz = run_formula(backend, _silu_rule, z, upcast(dy))
    later = [_shifted(_within(dz, positions, lag), -lag) for lag in reversed(range(len(weight)))]
    dx = run_formula(backend, _weighted_sum, wide, *later)
    dweight = jnp.stack([channel_sum(backend, dz * tap) for tap in taps])
    return dx.astype(x.dtype), dweight.astype(weight.dtype)
