"""Activations."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.dtypes import as_array, widen
from burnjax.ops.arguments import floats, resolve_dim
from burnjax.ops.layout import pointwise
from burnjax.ops.primitive import Kernel, Primitive


@Kernel
def exp(backend: Backend, x: Array) -> Array:
    return jnp.exp(x)


@Kernel
def erf(backend: Backend, x: Array) -> Array:
    return lax.erf(x)


@Kernel
def log_probabilities(backend: Backend, x: Array, dim: int) -> Array:
    return jax.nn.log_softmax(x, dim)


def relu(x: ArrayLike) -> Array:
    """Return `max(x, 0)`. The gradient at 0 is 0."""
    return _relu(as_array(x, "The input of relu"))


def _relu_forward(backend: Backend, x: Array) -> tuple[Array, Array]:
    y = pointwise(lambda x: jnp.where(x <= 0, 0, x), x)  # NaN passes through.
    return y, y  # The next layer keeps y anyway, so this residual is free.


def _relu_backward(backend: Backend, y: Array, dy: Array) -> tuple[Array]:
    return (pointwise(lambda y, dy: jnp.where(y <= 0, 0, dy), y, dy),)


_relu = Primitive("relu", _relu_forward, _relu_backward)


def gelu(x: ArrayLike) -> Array:
    """Return `x * Φ(x)`, in the exact form with erf."""
    return _gelu(*floats("gelu", x=x))


def _normal_cdf(backend: Backend, x: Array) -> Array:
    return 0.5 + 0.5 * erf(backend, x * math.sqrt(0.5))


def _gelu_forward(backend: Backend, x: Array) -> tuple[Array, Array]:
    y = pointwise(lambda x: (x * _normal_cdf(backend, widen(x))).astype(x.dtype), x)
    return y, x  # The backward pass computes the erf again, which saves memory.


def _gelu_backward(backend: Backend, x: Array, dy: Array) -> tuple[Array]:
    def rule(x: Array, dy: Array) -> Array:
        # dx = dy * (Φ(x) + x φ(x))
        x = widen(x)
        density = exp(backend, -0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        # Written as 1 - Φ(-x), or XLA would spot the forward pass's erf and store it after all.
        cdf = 1 - _normal_cdf(backend, -x)
        return (dy * (cdf + x * density)).astype(dy.dtype)

    return (pointwise(rule, x, dy),)


_gelu = Primitive("gelu", _gelu_forward, _gelu_backward)


def softmax(x: ArrayLike, dim: int) -> Array:
    """Turn scores into probabilities along `dim`."""
    (scores,) = floats("softmax", x=x)
    return _softmax(scores, dim=resolve_dim("softmax", dim, scores.ndim))


@Kernel
def probabilities(backend: Backend, x: Array, dim: int) -> Array:
    return jax.nn.softmax(x, dim)


def _softmax_forward(backend: Backend, x: Array, dim: int) -> tuple[Array, Array]:
    y = probabilities(backend, widen(x), dim).astype(x.dtype)
    return y, y


def _softmax_backward(backend: Backend, y: Array, dy: Array, dim: int) -> tuple[Array]:
    # dx_i = y_i * (dy_i - Σ_j dy_j y_j)
    return ((y * (dy - (widen(dy) * y).sum(dim, keepdims=True))).astype(y.dtype),)


_softmax = Primitive("softmax", _softmax_forward, _softmax_backward)


def log_softmax(x: ArrayLike, dim: int) -> Array:
    """Turn scores into log-probabilities along `dim`."""
    (scores,) = floats("log_softmax", x=x)
    return _log_softmax(scores, dim=resolve_dim("log_softmax", dim, scores.ndim))


def _log_softmax_forward(backend: Backend, x: Array, dim: int) -> tuple[Array, Array]:
    y = log_probabilities(backend, widen(x), dim).astype(x.dtype)
    return y, y


def _log_softmax_backward(backend: Backend, y: Array, dy: Array, dim: int) -> tuple[Array]:
    # dx_i = dy_i - exp(y_i) Σ_j dy_j
    return ((dy - exp(backend, widen(y)) * widen(dy).sum(dim, keepdims=True)).astype(y.dtype),)


_log_softmax = Primitive("log_softmax", _log_softmax_forward, _log_softmax_backward)
