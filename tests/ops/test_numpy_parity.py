"""An oracle that needs no PyTorch. The reference backend is none: it runs the ops' own formulas."""

import jax
import numpy as np
import pytest
from scipy import special

from burnjax.testing.assertions import compiled
from burnjax.testing.properties import for_calls

NUMPYS = """abs sign sqrt exp log log1p floor ceil round sin cos tan sinh cosh tanh asin acos atan
asinh acosh atanh atan2 add remainder fmod matmul sum mean prod max min cumsum cumprod sort"""


def standardized(x, epsilon, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def affine(y, gamma, beta, trailing=0):
    gamma, beta = (x if x is None else x.reshape(-1, *[1] * trailing) for x in (gamma, beta))
    return y * (1 if gamma is None else gamma) + (0 if beta is None else beta)


def group_norm(x, groups, gamma, beta, epsilon):
    y = standardized(x.reshape(len(x), groups, -1), epsilon).reshape(x.shape)
    return affine(y, gamma, beta, x.ndim - 2)


def batch_norm(x, gamma, beta, epsilon, *, rows):
    real, others = x if rows is None else x[rows], (0, *range(2, x.ndim))
    mean, variance = real.mean(others, keepdims=True), real.var(others, keepdims=True)
    y = affine((x - mean) / np.sqrt(variance + epsilon), gamma, beta, x.ndim - 2)
    return y, mean.ravel(), variance.ravel()


def cross_entropy(logits, targets, *, weights, smoothing, pad_tokens, reduction):
    counted, classes = ~np.isin(targets, pad_tokens), logits.shape[-1]
    weights = np.ones(classes) if weights is None else weights
    hot = np.eye(classes)[np.where(counted, targets, 0)]
    shares = ((1 - smoothing) * hot + smoothing / classes) * weights
    losses = -(shares * special.log_softmax(logits, -1)).sum(-1) * counted
    divisor = (hot @ weights * counted).sum() if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / (divisor or 1)


def linear(x, weight, bias):
    return x @ weight + (0 if bias is None else bias)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def keeping_dim(reduce, **options):
    return lambda x, dim: reduce(x, axis=dim, keepdims=True, **options)


ORACLES = {
    **{name: getattr(np, name) for name in NUMPYS.split()},
    **{f"{name}_dim": keeping_dim(getattr(np, name)) for name in ("sum", "mean", "prod", "max")},
    "batch_norm": batch_norm,
    "celu": lambda x, alpha: alpha * elu(x / alpha, 1),
    "clamp": np.clip,
    "cross_entropy": cross_entropy,
    "cummax": np.maximum.accumulate,
    "div": np.divide,
    "elu": elu,
    "erf": special.erf,
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_approximate": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "group_norm": group_norm,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "layer_norm": lambda x, gamma, beta, epsilon: affine(standardized(x, epsilon), gamma, beta),
    "leaky_relu": lambda x, slope: np.where(x < 0, slope * x, x),
    "linear": linear,
    "linear_cross_entropy": lambda x, weight, targets, bias, **options: cross_entropy(
        linear(x, weight, bias), targets, **options
    ),
    "log_sigmoid": special.log_expit,
    "log_softmax": special.log_softmax,
    "max_pair": np.maximum,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "mul": np.multiply,
    "powf": np.power,
    "recip": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0),
    "rms_norm": lambda x, gamma, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "softmax": special.softmax,
    "softplus": lambda x, beta: np.logaddexp(0, beta * x) / beta,
    "sub": np.subtract,
    "var": keeping_dim(np.var, ddof=1),
    "var_bias": keeping_dim(np.var),
    "vector_norm": lambda x, p, dim: np.linalg.norm(x, p, dim, keepdims=True),
}


@pytest.mark.parametrize("op", ORACLES)
def test_op_agrees_with_numpy(op, x64):
    def compare(call):
        args, options = call.arguments(*call.inputs)
        with np.errstate(all="ignore"):
            expected = jax.tree.leaves(ORACLES[op](*args, **options))
        found = jax.tree.leaves(compiled(call.function)(*call.inputs))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, strict=True)

    for_calls(op, compare, 2, ["float64"])
