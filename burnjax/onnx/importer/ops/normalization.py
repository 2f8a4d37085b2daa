"""Normalization. Statistics are in at least float32."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from burnjax import ops
from burnjax.core.dtypes import upcast
from burnjax.onnx.importer.registry import Flag, Ints, op
from burnjax.ops._internal import batch_norm_inference


@op("BatchNormalization")
def batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> tuple[Array, ...]:
    if not training_mode:
        return (batch_norm_inference(x, gamma, beta, mean, variance, epsilon).astype(x.dtype),)
    y, *of_batch = ops.batch_norm(x, gamma, beta, epsilon)
    pairs = zip((mean, variance), of_batch, strict=True)
    return y, *((momentum * old + (1 - momentum) * new).astype(old.dtype) for old, new in pairs)


@op("LayerNormalization")
def layer_norm(
    x: Array,
    gamma: Array,
    beta: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Array, Array, Array]:
    rows, dims = _as_rows(x, axis), tuple(range(x.ndim)[axis:])
    if gamma.shape == rows.shape[-1:] == x.shape[axis:] and (
        beta is None or beta.shape == gamma.shape
    ):
        y = ops.layer_norm(x, gamma, beta, epsilon)
    else:
        y = ops.layer_norm(rows, jnp.ones(rows.shape[-1], x.dtype), None, epsilon).reshape(x.shape)
        y = y * gamma if beta is None else y * gamma + beta
    wide = upcast(x)
    return y, wide.mean(dims, keepdims=True), lax.rsqrt(wide.var(dims, keepdims=True) + epsilon)


@op("RMSNormalization")
def rms_norm(
    x: Array, gamma: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Array:
    rows = _as_rows(x, axis)
    if gamma.shape == rows.shape[-1:] == x.shape[axis:]:
        return ops.rms_norm(x, gamma, epsilon)
    return ops.rms_norm(rows, jnp.ones(rows.shape[-1], x.dtype), epsilon).reshape(x.shape) * gamma


def _as_rows(x: Array, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


@op("GroupNormalization")
def group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Array:
    repeats = x.shape[1] // len(gamma)  # Before opset 21, the weights are by group.
    return ops.group_norm(x, num_groups, gamma.repeat(repeats), beta.repeat(repeats), epsilon)


@op("InstanceNormalization")
def instance_norm(x: Array, gamma: Array, beta: Array, *, epsilon: float = 1e-5) -> Array:
    return ops.group_norm(x, x.shape[1], gamma, beta, epsilon)


@op("MeanVarianceNormalization")
def mean_variance_norm(x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)


@op("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    norm = jnp.linalg.norm(upcast(x), p, axis, keepdims=True)
    return (x / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@op("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    padded = jnp.pad(
        upcast(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    )
    sums = sum(padded[:, at : at + x.shape[1]] for at in range(size))
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)
