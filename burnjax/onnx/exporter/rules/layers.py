"""The burnjax ops that ONNX has too. Runtimes know how to fuse these."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax import ops
from burnjax.core.dtypes import is_float, largest_float
from burnjax.onnx.exporter.builder import Value
from burnjax.onnx.exporter.converter import OP_RULES, Converter, rule
from burnjax.ops._internal import Sampling, Windows, key_ranges, upcast_op

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_approximate": ("Gelu", {"approximate": "tanh"}),
    "sigmoid": ("Sigmoid", {}),
    "softplus": ("Softplus", {}),
    "mish": ("Mish", {}),
}


def _activation(op: str, attributes: dict[str, Any], g: Converter, x: Value) -> Value | None:
    return g(op, x, **attributes) if is_float(x) else None


for _name, _form in _ACTIVATIONS.items():
    OP_RULES[_name] = functools.partial(_activation, *_form)


def _number(x: Value) -> float | None:
    return None if x.constant is None or x.ndim else float(x.constant)


@rule(OP_RULES, "silu")
def silu(g: Converter, x: Value) -> Value:
    return g("Mul", x, g("Sigmoid", x))


@rule(OP_RULES, "prelu")
def prelu(g: Converter, x: Value, slope: Value) -> Value | None:
    if (alpha := _number(slope)) is not None:
        return g("LeakyRelu", x, alpha=alpha)
    return g("PRelu", x, slope) if x.shape == g.result.shape else None


@rule(OP_RULES, "elu")
def elu(g: Converter, x: Value, alpha: Value) -> Value | None:
    return None if _number(alpha) is None else g("Elu", x, alpha=_number(alpha))


@rule(OP_RULES, "softmax")
def softmax(g: Converter, x: Value, *, dim: int) -> Value:
    return g("Softmax", x, axis=dim)


@rule(OP_RULES, "log_softmax")
def log_softmax(g: Converter, x: Value, *, dim: int) -> Value:
    return g("LogSoftmax", x, axis=dim)


@rule(OP_RULES, "matmul")
def matmul(g: Converter, a: Value, b: Value) -> Value:
    return g("MatMul", a, b)


@rule(OP_RULES, "linear")
def linear(
    g: Converter, x: Value, weight: Value, bias: Value | None, *, is_transposed: bool
) -> Value:
    if is_transposed and x.ndim == 2:
        return g("Gemm", x, weight, bias, transB=1)
    if is_transposed:
        weight = g.typed(g.transpose(weight, (1, 0)), weight.shape[::-1], x.dtype)
    if x.ndim == 2:
        y = g("Gemm", x, weight, bias)
    else:
        y = g("MatMul", x, weight) if bias is None else g("Add", g("MatMul", x, weight), bias)
    return dataclasses.replace(y, linear=(x, weight, bias))


def _sliding(windows: Windows) -> dict[str, Any] | None:
    attributes: dict[str, Any] = {
        "kernel_shape": [x.size for x in windows],
        "strides": [x.stride for x in windows],
        "dilations": [x.dilation for x in windows],
        "pads": [*(x.before for x in windows), *(x.after for x in windows)],
    }
    is_fixed = all(isinstance(x, int) for values in attributes.values() for x in values)
    return attributes if is_fixed else None


@rule(OP_RULES, "conv")
def conv(g: Converter, *operands: Value | None, windows: Windows, groups: int) -> Value | None:
    sliding = _sliding(windows)
    return g("Conv", *operands, group=groups, **sliding) if sliding else None


@rule(OP_RULES, "conv_transpose")
def conv_transpose(
    g: Converter, *operands: Value | None, windows: Windows, groups: int
) -> Value | None:
    extras = [max(-x.after, 0) for x in windows]
    sliding = _sliding(tuple(dataclasses.replace(x, after=max(x.after, 0)) for x in windows))
    if not sliding or any(extra >= x.stride for extra, x in zip(extras, windows, strict=True)):
        return None
    return g("ConvTranspose", *operands, group=groups, output_padding=extras, **sliding)


def _pooling(windows: Windows) -> dict[str, Any] | None:
    """ONNX Runtime refuses a window that can lie in the padding alone."""
    sliding = _sliding(windows)
    return sliding if sliding and all(max(x.before, x.after) < x.size for x in windows) else None


@rule(OP_RULES, "max_pool")
def max_pool(g: Converter, x: Value, *, windows: Windows) -> Value | None:
    return g("MaxPool", x, **sliding) if (sliding := _pooling(windows)) else None


@rule(OP_RULES, "avg_pool")
def avg_pool(
    g: Converter, x: Value, *, windows: Windows, count_pad: bool, ceil_mode: bool
) -> Value | None:
    if [(w.size, w.before, w.after) for w in windows] == [(size, 0, 0) for size in x.shape[2:]]:
        return g("GlobalAveragePool", x)
    if ceil_mode or not (sliding := _pooling(windows)):  # Runtimes disagree on the last divisor.
        return None
    del sliding["dilations"]
    return g("AveragePool", x, count_include_pad=int(count_pad), **sliding)


@rule(OP_RULES, "grid_sample")
def grid_sample(g: Converter, x: Value, grid: Value, *, sampling: Sampling) -> Value | None:
    mode, padding_mode, align_corners = sampling
    options = {"padding_mode": padding_mode, "align_corners": int(align_corners)}
    is_alike = x.dtype == grid.dtype
    return g("GridSample", x, grid, mode=mode.removeprefix("bi"), **options) if is_alike else None


@rule(OP_RULES, "layer_norm")
def layer_norm(
    g: Converter, x: Value, gamma: Value | None, beta: Value | None, epsilon: Value, *, center: bool
) -> Value | None:
    if gamma is None or _number(epsilon) is None:
        return None
    op = "LayerNormalization" if center else "RMSNormalization"
    return g(op, x, gamma, beta, epsilon=_number(epsilon))


@rule(OP_RULES, "group_norm")
def group_norm(
    g: Converter, x: Value, gamma: Value | None, beta: Value | None, epsilon: Value, *, groups: int
) -> Value | None:
    if x.ndim < 3 or _number(epsilon) is None:
        return None
    channels = x.shape[1]
    gamma = gamma or g.constant(np.ones(channels), x.dtype)
    beta = beta or g.constant(np.zeros(channels), x.dtype)
    if groups == channels:
        return g("InstanceNormalization", x, gamma, beta, epsilon=_number(epsilon))
    return g("GroupNormalization", x, gamma, beta, num_groups=groups, epsilon=_number(epsilon))


@rule(OP_RULES, "batch_norm_inference")
def batch_norm(g: Converter, x: Value, *vectors: Value, epsilon: float) -> Value:
    return g(
        "BatchNormalization", x, *(g.cast(v, x.dtype) for v in vectors), epsilon=float(epsilon)
    )


@rule(OP_RULES, "finite_padding")
def finite_padding(g: Converter, x: Value, is_padding: Value) -> Value:
    """It only keeps a NaN from the gradients. Attention itself keeps one from the other steps."""
    return x


@rule(OP_RULES, "attention")
def attention(g: Converter, *arrays: Value | None, options: Any) -> list[Value] | None:
    """Two products around a Softmax, which every runtime has."""

    def attend(query: Array, key: Array, value: Array, bias: Any, cap: Any, hidden: Any) -> Array:
        dtype, (query, key, value) = query.dtype, map(upcast_op, (query, key, value))
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat(repeats, 1), value.repeat(repeats, 1)
        scores = ops.matmul(ops.mul_scalar(query, options.scale), key.mT)
        scores = scores if cap is None else cap * jnp.tanh(scores / cap)
        masks = [] if hidden is None else [hidden]
        if bias is not None:
            scores, masks = scores + bias, [*masks, bias == -jnp.inf]
        rows, columns = scores.shape[2:]
        all_see_a_key = not masks and rows == columns
        if band := key_ranges.band(rows, columns, options.is_causal, options.window):
            masks.append(key_ranges.is_outside(band, columns))
        if not masks:
            return ops.cast(ops.matmul(ops.softmax(scores, 3), value), dtype)
        hidden = functools.reduce(jnp.logical_or, masks)
        scores = jnp.where(hidden, -largest_float(scores.dtype), scores)
        y = ops.matmul(ops.softmax(scores, 3), value)
        return ops.cast(y if all_see_a_key else y * ~hidden.all(-1)[..., None], dtype)

    has_dropout = arrays[8] is not None
    if options.quiet or options.has_own_ranges or has_dropout:
        return None
    return g.inline(attend, *arrays[:6])
