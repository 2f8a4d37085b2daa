"""Activations."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax import ops
from burnjax.core.dtypes import upcast
from burnjax.onnx.importer.registry import arg_extreme, op

op("Relu")(ops.relu)
op("Sigmoid")(ops.sigmoid)
op("HardSwish")(ops.hard_swish)
op("Mish")(ops.mish)


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return ops.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x < 0, slope * x, x)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@op("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(x) > lambd, x - jnp.sign(x) * bias, 0).astype(x.dtype)


@op("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return ops.elu(x, alpha)


@op("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return ops.celu(x, alpha)


@op("Selu")
def selu(x: Array, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Array:
    return gamma * ops.elu(x, alpha)


@op("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return ops.gelu(x) if approximate == "none" else ops.gelu_approximate(x)


@op("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return ops.hard_sigmoid(x, alpha, beta)


@op("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(alpha * x)


@op("Softplus")
def softplus(x: Array) -> Array:
    return ops.softplus(x)


@op("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + jnp.abs(x))


@op("Softmax")
def softmax(x: Array, *, axis: int = -1) -> Array:
    return ops.softmax(x, axis)


@op("LogSoftmax")
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """Through log1p, so that the log of a probability near 1 keeps its digits, as ONNX asks."""
    shifted = upcast(x) - lax.stop_gradient(x.max(axis, keepdims=True))
    is_top = hardmax(x, axis=axis) > 0
    others = jnp.where(is_top, jnp.expm1(shifted), jnp.exp(shifted)).sum(axis, keepdims=True)
    return (shifted - jnp.log1p(others)).astype(x.dtype)


@op("Hardmax")
def hardmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.one_hot(arg_extreme("argmax", x, axis), x.shape[axis], dtype=x.dtype, axis=axis)
