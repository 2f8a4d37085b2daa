"""Activations."""

import functools
import math
from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, NUMBERS, floats, operand, resolve_dim, scalar_of
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.elementwise import elementwise
from burnjax.ops.base.kernels import run_formula
from burnjax.ops.base.kernels.general import Formula
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.arithmetic import add_scalar, clamp, div_scalar, mul, mul_scalar, neg
from burnjax.ops.tensor.comparison import lower_equal
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import with_shape
from burnjax.ops.tensor.slicing import narrow

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Φ(-x) exp(x² / 2) as a ratio of polynomials: a minimax fit on [0, 15], within 1e-8 relatively.
_TAIL_RATIO = (
    (0.00412199398, 0.0406871994, 0.183418221, 0.438577858, 0.5),
    (0.0103321924, 0.101993927, 0.469946931, 1.20332131, 1.67504058, 1.0),
)


def _with_parameter(op: str, x: ArrayLike, name: str, value: ArrayLike) -> tuple[Array, Array]:
    values = operand(op, x, FLOATS)
    return values, scalar_of(op, name, value, values.dtype)


def relu(x: ArrayLike) -> Array:
    """Return `max(x, 0)`. The gradient at 0 is 0."""
    return _relu(operand("relu", x, NUMBERS))


# NaN passes through. The next layer keeps the output anyway, so that residual is free.
_relu = elementwise(
    "relu",
    lambda xp, x: xp.where(x <= 0, 0, x),
    lambda xp, dy, y: xp.where(y <= 0, 0, dy),
    keeps="output",
)


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """Scale negative values by `negative_slope`. The gradient at 0 is 1."""
    return _prelu(*_with_parameter("leaky_relu", x, "negative_slope", negative_slope))


def prelu(x: ArrayLike, alpha: ArrayLike) -> Array:
    """Scale negative values by `alpha`, which is `[1]`, or `[channels]` for dim 1."""
    values, slopes = floats("prelu", x=x, alpha=alpha)
    if slopes.shape == (1,):
        return _prelu(values, with_shape(slopes))
    if slopes.ndim != 1 or slopes.shape != values.shape[1:2]:
        raise ValueError(
            f"prelu got alpha of shape {slopes.shape} for input of shape {values.shape}, but "
            "expected (1,) or one slope for each channel of dim 1."
        )
    return _prelu(values, with_shape(slopes, *slopes.shape, *[1] * (values.ndim - 2)))


_prelu = elementwise(
    "prelu",
    lambda xp, x, slope: xp.where(x < 0, x * slope, x),
    lambda xp, dy, x, slope: (xp.where(x < 0, dy * slope, dy), xp.where(x < 0, dy * x, 0)),
)


def gelu(x: ArrayLike) -> Array:
    """Return `x * Φ(x)`, the exact form, where Φ is the normal distribution function."""
    return _gelu(operand("gelu", x, FLOATS))


def _polynomial(coefficients: Sequence[float], x: XpArray) -> XpArray:
    return functools.reduce(lambda total, each: total * x + each, coefficients)


def _normal_cdf(xp: Namespace, x: XpArray, bound: float, plus_slope: bool = False) -> XpArray:
    """Return Φ(x), or Φ(x) + x φ(x). It mirrors the lower tail, where `1 + erf` would cancel.

    Each exp and division has one use, since XLA would store one with two in memory.
    """
    step = xp.astype(x >= 0, x.dtype)
    distance = xp.clip(x * (2 * step - 1), None, bound)
    gaussian = xp.exp(-0.5 * distance * distance)
    slope = distance * (1 / math.sqrt(2 * math.pi)) if plus_slope else 0
    if x.dtype == xp.float32:  # XLA's erfc would cost Burn's MNIST network a tenth of its step.
        above, below = (_polynomial(each, distance) for each in _TAIL_RATIO)
        tail = gaussian * (above / below - slope)
    else:
        tail = 0.5 * xp.erfc(distance * math.sqrt(0.5)) - gaussian * slope
    return step + (1 - 2 * step) * tail


# Any bound from 39 on is exact, as the tail has underflowed. With equal bounds, XLA would spot the
# forward pass's work in the rule and store it. This way the input is all that is kept.
_gelu = elementwise(
    "gelu",
    lambda xp, x: x * _normal_cdf(xp, x, bound=40.0),
    lambda xp, dy, x: dy * _normal_cdf(xp, x, bound=41.0, plus_slope=True),
)


def gelu_approximate(x: ArrayLike) -> Array:
    """Return `x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 x³)))`, the `gelu` of GPT-2."""
    return _gelu_approximate(operand("gelu_approximate", x, FLOATS))


def _bounded(xp: Namespace, x: XpArray) -> XpArray:
    return xp.clip(x, -30.0, 30.0)  # The gate is flat from here on, and the cube could overflow.


def _tanh_gate(xp: Namespace, x: XpArray) -> XpArray:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits where it is nearly 0.
    return xp.sigmoid(x * (2 * _GELU_LINEAR + 2 * _GELU_CUBIC * x * x))


def _gelu_approximate_rule(xp: Namespace, dy: XpArray, x: XpArray) -> XpArray:
    x = _bounded(xp, x)
    square = x * x  # In another order than `_tanh_gate`, or XLA would spot that gate and store it.
    gate = xp.sigmoid(x * (2 * _GELU_LINEAR + 2 * _GELU_CUBIC * square))
    return dy * gate * (1 + (1 - gate) * x * (2 * _GELU_LINEAR + 6 * _GELU_CUBIC * square))


_gelu_approximate = elementwise(
    "gelu_approximate", lambda xp, x: x * _tanh_gate(xp, _bounded(xp, x)), _gelu_approximate_rule
)


def sigmoid(x: ArrayLike) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return _sigmoid(operand("sigmoid", x, FLOATS))


_sigmoid = elementwise(
    "sigmoid", lambda xp, x: xp.sigmoid(x), lambda xp, dy, y: dy * y * (1 - y), keeps="output"
)


def _log_one_plus_exp(xp: Namespace, x: XpArray) -> XpArray:
    return xp.logaddexp(x, xp.zeros_like(x))


def softplus(x: ArrayLike, beta: ArrayLike = 1.0) -> Array:
    """Return `log(1 + exp(beta * x)) / beta`, without overflow."""
    values = autocast_float32(operand("softplus", x, FLOATS))
    return cast(div_scalar(_softplus(mul_scalar(upcast_op(values), beta)), beta), values.dtype)


def log_sigmoid(x: ArrayLike) -> Array:
    """Return `log(sigmoid(x))`, without underflow."""
    return neg(_softplus(neg(operand("log_sigmoid", x, FLOATS))))


_softplus = elementwise("softplus", _log_one_plus_exp, lambda xp, dy, x: dy * xp.sigmoid(x))


def silu(x: ArrayLike) -> Array:
    """Return `x * sigmoid(x)`, also called swish."""
    return _silu(operand("silu", x, FLOATS))


def _silu_rule(xp: Namespace, dy: XpArray, x: XpArray) -> XpArray:
    # Each sigmoid has one use, and neither is the forward pass's, or XLA would store it.
    bounded = xp.clip(x, None, 100.0)
    return dy * xp.sigmoid(bounded) * (1 + bounded * xp.sigmoid(-bounded))


_silu = elementwise("silu", lambda xp, x: x * xp.sigmoid(x), _silu_rule)


def mish(x: ArrayLike) -> Array:
    """Return `x * tanh(softplus(x))`."""
    return _mish(operand("mish", x, FLOATS))


def _mish_rule(xp: Namespace, dy: XpArray, x: XpArray) -> XpArray:
    gate = xp.tanh(_log_one_plus_exp(xp, x))
    return dy * (gate + x * (1 - gate * gate) * xp.sigmoid(x))


_mish = elementwise("mish", lambda xp, x: x * xp.tanh(_log_one_plus_exp(xp, x)), _mish_rule)


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(*_with_parameter("elu", x, "alpha", alpha))


def selu(x: ArrayLike) -> Array:
    """Return `1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    values = operand("selu", x, FLOATS)
    return cast(mul_scalar(elu(upcast_op(values), _SELU_ALPHA), _SELU_SCALE), values.dtype)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Return `x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    values = operand("celu", x, FLOATS)
    if isinstance(alpha, int | float) and alpha <= 0:
        raise ValueError(f"celu got alpha={alpha}, but expected a positive number.")
    return cast(mul_scalar(elu(div_scalar(upcast_op(values), alpha)), alpha), values.dtype)


def _elu_value(xp: Namespace, x: XpArray, alpha: XpArray) -> XpArray:
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x)))


def _elu_rule(xp: Namespace, dy: XpArray, x: XpArray, alpha: XpArray) -> tuple[XpArray, XpArray]:
    negative = xp.where(x > 0, 0, x)
    return xp.where(x > 0, dy, dy * alpha * xp.exp(negative)), dy * xp.expm1(negative)


_elu = elementwise("elu", _elu_value, _elu_rule)


def hard_sigmoid(x: ArrayLike, alpha: ArrayLike = 0.2, beta: ArrayLike = 0.5) -> Array:
    """Return `alpha * x + beta`, clamped to `[0, 1]`. PyTorch's `alpha` is 1 / 6."""
    values = operand("hard_sigmoid", x, FLOATS)
    return cast(clamp(add_scalar(mul_scalar(upcast_op(values), alpha), beta), 0, 1), values.dtype)


def hard_swish(x: ArrayLike) -> Array:
    """Return `x * hard_sigmoid(x, 1 / 6)`."""
    values = operand("hard_swish", x, FLOATS)
    return mul(values, hard_sigmoid(values, 1 / 6))


def tanhshrink(x: ArrayLike) -> Array:
    """Return `x - tanh(x)`."""
    return _tanhshrink(operand("tanhshrink", x, FLOATS))


_tanhshrink = elementwise(
    "tanhshrink", lambda xp, x: x - xp.tanh(x), lambda xp, dy, x: dy * xp.tanh(x) ** 2
)


def threshold(x: ArrayLike, threshold: ArrayLike, value: ArrayLike) -> Array:
    """Return `x` where it is above `threshold`, and `value` elsewhere. NaN passes through."""
    values, bound = _with_parameter("threshold", x, "threshold", threshold)
    fill = scalar_of("threshold", "value", value, values.dtype)
    return mask_fill(values, lower_equal(values, bound), fill)


def glu(x: ArrayLike, dim: int) -> Array:
    """Return the first half of `dim` times the sigmoid of its second half."""
    values = operand("glu", x, FLOATS)
    half, odd = divmod(values.shape[resolve_dim("glu", dim, values.ndim)], 2)
    if odd:
        raise ValueError(f"glu got dim {dim} of shape {values.shape}, but expected an even size.")
    return mul(narrow(values, dim, 0, half), sigmoid(narrow(values, dim, half, half)))


def _along_dim(name: str, value: Formula, rule: Formula) -> Primitive[Array]:
    """Make an op that keeps its output, from `value(xp, x, dim)` and `rule(xp, dy, y, dim)`."""

    def forward(backend: Backend, x: Array, dim: int) -> tuple[Array, Array]:
        y = run_formula(backend, value, upcast(x), dim=dim).astype(x.dtype)
        return y, y

    def backward(backend: Backend, y: Array, dy: Array, dim: int) -> tuple[Array]:
        return (run_formula(backend, rule, upcast(dy), upcast(y), dim=dim).astype(y.dtype),)

    return Primitive(name, forward, backward)


def softmax(x: ArrayLike, dim: int) -> Array:
    """Return `exp(x) / sum(exp(x))` along `dim`: probabilities, in the shape of `x`.

    >>> ops.softmax(jnp.array([1000.0, 1000.0]), 0).tolist()
    [0.5, 0.5]
    """
    scores = autocast_float32(operand("softmax", x, FLOATS))
    return _softmax(scores, dim=resolve_dim("softmax", dim, scores.ndim))


def _subtract_max(xp: Namespace, x: XpArray, dim: int) -> XpArray:
    """Shift scores so that their exponentials cannot overflow."""
    return x - xp.stop_gradient(xp.max(x, axis=dim, keepdims=True)) if x.shape[dim] != 0 else x


def _probabilities(xp: Namespace, x: XpArray, dim: int) -> XpArray:
    weights = xp.exp(_subtract_max(xp, x, dim))
    return weights / xp.sum(weights, axis=dim, keepdims=True)


def _softmax_rule(xp: Namespace, dy: XpArray, y: XpArray, dim: int) -> XpArray:
    # dx_i = y_i (dy_i - Σ_j dy_j y_j)
    return y * (dy - xp.sum(dy * y, axis=dim, keepdims=True))


_softmax = _along_dim("softmax", _probabilities, _softmax_rule)


def quiet_softmax(x: ArrayLike, dim: int) -> Array:
    """Return `exp(x) / (1 + sum(exp(x)))` along `dim`, which is near 0 if all scores are low.

    >>> ops.quiet_softmax(jnp.zeros(3), 0).tolist()
    [0.25, 0.25, 0.25]
    """
    scores = autocast_float32(operand("quiet_softmax", x, FLOATS))
    dim = resolve_dim("quiet_softmax", dim, scores.ndim)
    return _quiet_softmax(scores, dim=dim) if scores.shape[dim] != 0 else scores


def _quiet_probabilities(xp: Namespace, x: XpArray, dim: int) -> XpArray:
    # The 1 is the weight of one more score, of 0, which the shift must cover too.
    shift = xp.stop_gradient(xp.clip(xp.max(x, axis=dim, keepdims=True), 0.0, None))
    weights = xp.exp(x - shift)
    return weights / (xp.exp(-shift) + xp.sum(weights, axis=dim, keepdims=True))


_quiet_softmax = _along_dim("quiet_softmax", _quiet_probabilities, _softmax_rule)


def log_softmax(x: ArrayLike, dim: int) -> Array:
    """Return `x - log(sum(exp(x)))` along `dim`: log-probabilities, in the shape of `x`."""
    scores = autocast_float32(operand("log_softmax", x, FLOATS))
    return _log_softmax(scores, dim=resolve_dim("log_softmax", dim, scores.ndim))


def log_probabilities(xp: Namespace, x: XpArray, dim: int) -> XpArray:
    shifted = _subtract_max(xp, x, dim)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=dim, keepdims=True))


def _log_softmax_rule(xp: Namespace, dy: XpArray, y: XpArray, dim: int) -> XpArray:
    # dx_i = dy_i - exp(y_i) Σ_j dy_j
    return dy - xp.exp(y) * xp.sum(dy, axis=dim, keepdims=True)


_log_softmax = _along_dim("log_softmax", log_probabilities, _log_softmax_rule)
