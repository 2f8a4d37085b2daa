"""Normalization, computed in at least float32 and with the biased variance."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import (
    FLOATS,
    check_channels,
    check_rank,
    check_vector,
    floats,
    integer,
    operand,
    scalar,
)
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import as_array, describe, upcast
from burnjax.core.static import Static
from burnjax.ops.base import kernels
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.base.recorder import one_op
from burnjax.ops.tensor.arithmetic import add, mul
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import with_shape


def _epsilon(op: str, epsilon: ArrayLike, x: Array) -> Array:
    return jnp.asarray(scalar(op, "epsilon", epsilon, 0), jnp.promote_types(x.dtype, jnp.float32))


def _input(op: str, x: ArrayLike) -> Array:
    return autocast_float32(operand(op, x, FLOATS))


def layer_norm(
    x: ArrayLike, gamma: ArrayLike, beta: ArrayLike | None = None, epsilon: ArrayLike = 1e-5
) -> Array:
    """LayerNorm: `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, over the last dim.

    `x` is `[..., d]`, and `gamma` and `beta` are `[d]`. The variance is the biased one.

    >>> ops.layer_norm(jnp.array([1.0, 3.0]), jnp.ones(2), epsilon=0).tolist()
    [-1.0, 1.0]
    """
    return _over_last_dim("layer_norm", x, gamma, beta, epsilon, center=True)


def rms_norm(x: ArrayLike, gamma: ArrayLike, epsilon: ArrayLike = 1e-5) -> Array:
    """RMSNorm: `x / sqrt(mean(x²) + epsilon) * gamma`, over the last dim of `[..., d]`."""
    return _over_last_dim("rms_norm", x, gamma, None, epsilon, center=False)


def _over_last_dim(
    op: str,
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None,
    epsilon: ArrayLike,
    center: bool,
) -> Array:
    values, scale, shift = floats(op, x=_input(op, x), gamma=gamma, beta=beta)
    check_rank(op, "input", values, "...", "features")
    for name, vector in (("gamma", scale), ("beta", shift)):
        check_vector(op, name, vector, values.shape[-1], "for each position of the last dim")
    return _layer_norm(values, scale, shift, _epsilon(op, epsilon, values), center=center)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
) -> Array:
    """GroupNorm: as `layer_norm`, over each of `num_groups` runs of adjacent channels in a row.

    `x` is `[batch, channels, ...]`, and `gamma` and `beta` are `[channels]`.
    """
    op = "group_norm"
    values, *vectors = floats(op, x=_input(op, x), gamma=gamma, beta=beta)
    check_rank(op, "input", values, "batch", "channels", "...")
    channels = values.shape[1]
    if channels % integer(op, "num_groups", num_groups, minimum=1):
        raise ValueError(
            f"{op} got num_groups={num_groups}, but expected a divisor of the {channels} channels "
            f"on dim 1 of {values.shape}."
        )
    for name, vector in zip(("gamma", "beta"), vectors, strict=True):
        check_vector(op, name, vector, channels, "a channel")
    arrays = values, *vectors, _epsilon(op, epsilon, values)
    return one_op(op, _group_norm, *arrays, groups=num_groups)


def _group_norm(
    x: Array, gamma: Array | None, beta: Array | None, epsilon: Array, groups: int
) -> Array:
    batch, channels, *rest = x.shape
    grouped = with_shape(upcast_op(x), batch, groups, channels // groups * math.prod(rest))
    y = with_shape(_layer_norm(grouped, None, None, epsilon, center=True), *x.shape)
    columns = (
        None if each is None else with_shape(each, channels, *[1] * len(rest))
        for each in (gamma, beta)
    )
    return cast(_affine(y, *columns), x.dtype)


def _affine(y: Array, scale: Array | None, shift: Array | None) -> Array:
    y = y if scale is None else mul(y, upcast_op(scale))
    return y if shift is None else add(y, upcast_op(shift))


def _layer_norm_forward(
    backend: Backend,
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    epsilon: Array,
    center: bool,
) -> tuple[Array, Any]:
    y, saved = kernels.layer_norm_fwd(backend, x, gamma, beta, epsilon, center)
    return y, (saved, gamma, Static(beta is not None))


def _layer_norm_backward(
    backend: Backend, residuals: Any, dy: Array, center: bool
) -> tuple[Array | None, ...]:
    saved, gamma, has_beta = residuals
    dx, dgamma, dbeta, depsilon = kernels.layer_norm_bwd(backend, saved, gamma, dy, center)
    return dx, None if gamma is None else dgamma, dbeta if has_beta.value else None, depsilon


_layer_norm = Primitive("layer_norm", _layer_norm_forward, _layer_norm_backward)


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    epsilon: ArrayLike = 1e-5,
    *,
    rows: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """BatchNorm in training: `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, by channel.

    Args:
        x: `[batch, channels, ...]`.
        gamma: `[channels]`, like `beta`.
        rows: `bool[batch]`. Only the rows where it is true count in the statistics.

    Returns:
        The result, and the mean and the biased variance as `[channels]` in at least float32.

    >>> y, mean, variance = ops.batch_norm(jnp.array([[1.0], [5.0]]), jnp.ones(1), jnp.zeros(1))
    >>> mean.item(), variance.item()
    (3.0, 4.0)
    """
    inputs, scale, shift = _batch_operands(x, gamma, beta)
    flags = _flags(rows, inputs)
    return _batch_norm(inputs, scale, shift, _epsilon("batch_norm", epsilon, inputs), flags)


def mixed_batch_norm(
    x: Array, gamma: Array, beta: Array, epsilon: float, rows: Array | None
) -> tuple[Array, Array, Array]:
    """As `batch_norm`, but `x` and the result keep their dtype beside a wider scale and shift."""
    wide, scale, shift = _batch_operands(x, gamma, beta)
    return _batch_norm(x, scale, shift, _epsilon("batch_norm", epsilon, wide), _flags(rows, x))


def _flags(rows: ArrayLike | None, x: Array) -> Array | None:
    if rows is None:
        return None
    flags = as_array(rows, "The rows of batch_norm")
    if flags.dtype != bool or flags.shape != x.shape[:1]:
        raise ValueError(
            f"batch_norm got rows of {describe(flags)}, but expected bool[{len(x)}]: one flag "
            f"for each row of the input of shape {x.shape}. Keep the batch on dim 0."
        )
    return flags


def batch_norm_inference(
    x: ArrayLike, gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    """Normalize `[batch, channels, ...]` by statistics that are given."""
    arrays = *_batch_operands(x, gamma, beta), mean, variance
    return one_op("batch_norm_inference", _by_statistics, *arrays, epsilon=epsilon)


def _by_statistics(
    inputs: Array, scale: Array, shift: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    scale = upcast(scale) / jnp.sqrt(upcast(variance) + epsilon)
    mean, scale, shift = (
        each.reshape(-1, *[1] * (inputs.ndim - 2)) for each in (mean, scale, shift)
    )
    return cast(_affine(add(upcast_op(inputs), -mean), scale, shift), inputs.dtype)


def _batch_operands(x: ArrayLike, gamma: ArrayLike, beta: ArrayLike) -> list[Any]:
    inputs, scale, shift = floats("batch_norm", x=x, gamma=gamma, beta=beta)
    check_rank("batch_norm", "input", inputs, "batch", "channels", "...")
    check_rank("batch_norm", "gamma", scale, "channels")
    check_channels("batch_norm", inputs, len(scale), "gamma")
    check_vector("batch_norm", "beta", shift, len(scale), "a channel")
    return [inputs, scale, shift]


def _batch_norm_forward(
    backend: Backend, x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Array | None
) -> tuple[tuple[Array, Array, Array], Any]:
    layout = kernels.image_layout(backend)
    y, mean, variance = kernels.batch_norm_fwd(
        backend, layout.enter(x), gamma, beta, epsilon, rows, layout.channel_axis
    )
    # The only large residual is the input, which the backward pass centers again.
    saved = x, gamma, mean, 1 / jnp.sqrt(variance + epsilon), rows
    return (layout.exit(y), mean, variance), saved


def _batch_norm_backward(
    backend: Backend, saved: Any, cotangents: tuple[Array, Array, Array]
) -> tuple[Array | None, ...]:
    layout, (x, gamma, mean, inverse_std, rows) = kernels.image_layout(backend), saved
    cotangents = layout.enter(cotangents[0]), *cotangents[1:]
    dx, *others = kernels.batch_norm_bwd(
        backend, layout.enter(x), gamma, mean, inverse_std, rows, layout.channel_axis, cotangents
    )
    return layout.exit(dx), *others, None


_batch_norm = Primitive("batch_norm", _batch_norm_forward, _batch_norm_backward)
