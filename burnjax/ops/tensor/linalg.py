"""Lengths of vectors along one dim, which is kept. The gradient at a zero vector is zero."""

import math
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, broadcast_shape, floats, operand, resolve_dim, scalar
from burnjax.core.backend_registry import Backend
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor import unary
from burnjax.ops.tensor.arithmetic import clamp_min, div, mul
from burnjax.ops.tensor.comparison import not_equal_elem
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.reduction import sum_dim, upcast_op
from burnjax.ops.tensor.shape import expand
from burnjax.ops.tensor.sort import max_dim, min_dim


def vector_norm(x: ArrayLike, p: float, dim: int) -> Array:
    """Return `(Σ |x|^p)^(1 / p)` along `dim`, which is kept, for a static `p`.

    A `p` of 0 counts the values that are not zero, and `inf` and `-inf` take the largest and the
    smallest magnitude.
    """
    values = operand("vector_norm", x, FLOATS)
    dim = resolve_dim("vector_norm", dim, values.ndim)
    if not isinstance(p, int | float) or not (p >= 0 or p == -math.inf):
        raise ValueError(f"vector_norm got p={p!r}, but expected a static number >= 0, or -inf.")
    if math.isinf(p):
        return (max_dim if p > 0 else min_dim)(unary.abs(values), dim)
    if p == 0:
        return sum_dim(cast(not_equal_elem(values, 0), values.dtype), dim)
    if p == 1 or values.shape[dim] == 0:
        return sum_dim(unary.abs(values), dim)
    return cast(_norm(upcast_op(values), p=p, dim=dim), values.dtype)


def l1_norm(x: ArrayLike, dim: int) -> Array:
    """Return the sum of the magnitudes along `dim`, which is kept."""
    return vector_norm(x, 1, dim)


def l2_norm(x: ArrayLike, dim: int) -> Array:
    """Return the Euclidean length along `dim`, which is kept."""
    return vector_norm(x, 2, dim)


def _power_of_magnitude(xp: Namespace, x: XpArray, exponent: float) -> XpArray:
    """0 gives 0 for any exponent, and JAX's own gradient there stays finite."""
    return xp.where(x == 0, 0, xp.abs(xp.where(x == 0, 1, x)) ** exponent)


def _length(xp: Namespace, x: XpArray, p: float, dim: int) -> XpArray:
    # Scaled by the largest magnitude, so that the powers neither overflow nor vanish.
    scale = xp.stop_gradient(xp.max(xp.abs(x), axis=dim, keepdims=True))
    scale = xp.where((scale > 0) & xp.isfinite(scale), scale, 1)
    total = xp.sum(_power_of_magnitude(xp, x / scale, p), axis=dim, keepdims=True)
    return scale * _power_of_magnitude(xp, total, 1 / p)


def _length_rule(xp: Namespace, dy: XpArray, x: XpArray, y: XpArray, p: float) -> XpArray:
    # dx = dy sign(x) (|x| / y)^(p - 1)
    unit = x / xp.where(y == 0, 1, y)
    return dy * (unit if p == 2 else xp.sign(x) * _power_of_magnitude(xp, unit, p - 1))


def _norm_forward(backend: Backend, x: Array, p: float, dim: int) -> tuple[Array, Any]:
    y = run_formula(backend, _length, x, p=p, dim=dim)
    return y, (x, y)


def _norm_backward(backend: Backend, saved: Any, dy: Array, p: float, dim: int) -> tuple[Array]:
    return (run_formula(backend, _length_rule, dy, *saved, p=p),)


_norm = Primitive("vector_norm", _norm_forward, _norm_backward)


def vector_normalize(x: ArrayLike, p: float, dim: int, epsilon: ArrayLike = 1e-12) -> Array:
    """Divide `x` by its `vector_norm`, or by `epsilon` if that is larger."""
    values = operand("vector_normalize", x, FLOATS)
    floor = scalar("vector_normalize", "epsilon", epsilon, 0)
    wide = upcast_op(values)
    return cast(div(wide, clamp_min(vector_norm(wide, p, dim), floor)), values.dtype)


def cosine_similarity(x: ArrayLike, y: ArrayLike, dim: int, epsilon: ArrayLike = 1e-8) -> Array:
    """Return the cosine of the angle between `x` and `y` along `dim`, which is kept.

    A length counts as at least `epsilon`.
    """
    pair = floats("cosine_similarity", x=x, y=y)
    shape = broadcast_shape("cosine_similarity", *pair)
    dim = resolve_dim("cosine_similarity", dim, len(shape))
    units = (vector_normalize(expand(upcast_op(each), shape), 2, dim, epsilon) for each in pair)
    return cast(sum_dim(mul(*units), dim), pair[0].dtype)
