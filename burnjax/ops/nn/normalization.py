"""Normalization, computed in at least float32 and with the biased variance."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax._utils.checks import check_channels, check_rank, check_vector, floats, integer, scalar
from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import as_array, describe, upcast
from burnjax.ops.base.barrier import dependent_zero
from burnjax.ops.base.layout import channel_sum, channels_first, channels_last
from burnjax.ops.base.namespace import JAX_NAMESPACE, Namespace
from burnjax.ops.base.primitive import Primitive, run_formula
from burnjax.ops.tensor.arithmetic import add, mul
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import with_shape


def _epsilon(op: str, epsilon: ArrayLike, x: Array) -> Array:
    return jnp.asarray(scalar(op, "epsilon", epsilon, 0), jnp.promote_types(x.dtype, jnp.float32))


def layer_norm(
    x: ArrayLike, gamma: ArrayLike, beta: ArrayLike | None = None, epsilon: ArrayLike = 1e-5
) -> Array:
    """Normalize the last dim, and then scale and shift it by `[d]` vectors."""
    return _over_last_dim("layer_norm", x, gamma, beta, epsilon, centre=True)


def rms_norm(x: ArrayLike, gamma: ArrayLike, epsilon: ArrayLike = 1e-5) -> Array:
    """Divide the last dim by its root mean square, and then scale it by a `[d]` vector."""
    return _over_last_dim("rms_norm", x, gamma, None, epsilon, centre=False)


def _over_last_dim(
    op: str,
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike | None,
    epsilon: ArrayLike,
    centre: bool,
) -> Array:
    values, scale, shift = floats(op, x=x, gamma=gamma, beta=beta)
    check_rank(op, "input", values, "...", "features")
    for name, vector in (("gamma", scale), ("beta", shift)):
        check_vector(op, name, vector, values.shape[-1], "for each position of the last dim")
    y = _standardize(upcast_op(values), _epsilon(op, epsilon, values), centre=centre)
    return cast(_affine(y, scale, shift), values.dtype)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
) -> Array:
    """Normalize each run of adjacent channels of `[batch, channels, ...]`, row by row."""
    op = "group_norm"
    values, *vectors = floats(op, x=x, gamma=gamma, beta=beta)
    check_rank(op, "input", values, "batch", "channels", "...")
    batch, channels, *rest = values.shape
    if channels % integer(op, "num_groups", num_groups, minimum=1):
        raise ValueError(
            f"{op} got num_groups={num_groups}, but expected a divisor of the {channels} channels "
            f"on dim 1 of {values.shape}."
        )
    for name, vector in zip(("gamma", "beta"), vectors, strict=True):
        check_vector(op, name, vector, channels, "a channel")
    grouped = with_shape(
        upcast_op(values), batch, num_groups, channels // num_groups * math.prod(rest)
    )
    y = with_shape(_standardize(grouped, _epsilon(op, epsilon, values), centre=True), *values.shape)
    columns = (
        None if each is None else with_shape(each, channels, *[1] * len(rest)) for each in vectors
    )
    return cast(_affine(y, *columns), values.dtype)


def _affine(y: Array, scale: Array | None, shift: Array | None) -> Array:
    y = y if scale is None else mul(y, upcast_op(scale))
    return y if shift is None else add(y, upcast_op(shift))


def _standardized(xp: Namespace, x: Any, epsilon: Any, centre: bool) -> tuple[Any, Any]:
    # Two passes: E[x²] - E[x]² loses every digit when the mean is large.
    x = x - xp.sum(x, axis=-1, keepdims=True) / x.shape[-1] if centre else x
    inverse_std = 1 / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / x.shape[-1] + epsilon)
    return x * inverse_std, inverse_std


def _standardized_rule(
    xp: Namespace, dy: Any, y: Any, inverse_std: Any, centre: bool
) -> tuple[Any, Any]:
    # dx = (dy - mean(dy) - y mean(dy y)) / std
    along = xp.sum(dy * y, axis=-1, keepdims=True)
    indirect = y * along + xp.sum(dy, axis=-1, keepdims=True) if centre else y * along
    depsilon = xp.sum(-0.5 * dy * y * inverse_std**2)
    return (dy - indirect / y.shape[-1]) * inverse_std, depsilon


def _standardize_forward(
    backend: Backend, x: Array, epsilon: Array, centre: bool
) -> tuple[Array, Any]:
    y, inverse_std = run_formula(backend, _standardized, x, epsilon, centre=centre)
    return y, (y, inverse_std)  # The gradient of gamma keeps y anyway.


def _standardize_backward(backend: Backend, saved: Any, dy: Array, centre: bool) -> Any:
    return run_formula(backend, _standardized_rule, dy, *saved, centre=centre)


_standardize = Primitive("standardize", _standardize_forward, _standardize_backward)


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    epsilon: ArrayLike = 1e-5,
    *,
    rows: ArrayLike | None = None,
) -> tuple[Array, Array, Array]:
    """Normalize `[batch, channels, ...]` by each channel's statistics over the batch.

    Only the rows where the bool vector `rows` is true count. Returns the result, and the mean and
    biased variance as `[channels]` in at least float32.
    """
    inputs, scale, shift = _batch_operands(x, gamma, beta)
    if rows is not None:
        rows = as_array(rows, "The rows of batch_norm")
        if rows.dtype != bool or rows.shape != inputs.shape[:1]:
            raise ValueError(
                f"batch_norm got rows of {describe(rows)}, but expected bool[{len(inputs)}]: one "
                f"flag for each row of the input of shape {inputs.shape}. Keep the batch on dim 0."
            )
    return _batch_norm(inputs, scale, shift, _epsilon("batch_norm", epsilon, inputs), rows)


def batch_norm_inference(
    x: ArrayLike, gamma: Array, beta: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    """Normalize `[batch, channels, ...]` by statistics that are given."""
    inputs, scale, shift = _batch_operands(x, gamma, beta)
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


def _real_rows(xp: Namespace, x: Any, rows: Any) -> Any:
    """Zero the padding. Multiplying by the mask would let a NaN there through."""
    return (
        x if rows is None else xp.where(xp.reshape(rows, (x.shape[0], *[1] * (x.ndim - 1))), x, 0)
    )


def _normalized_batch(
    xp: Namespace, x: Any, gamma: Any, beta: Any, epsilon: Any, cells: Any, rows: Any
) -> tuple[Any, Any, Any]:
    others = tuple(range(x.ndim - 1))
    mean = xp.sum(_real_rows(xp, x, rows), axis=others) / cells
    variance = xp.sum(xp.square(_real_rows(xp, x - mean, rows)), axis=others) / cells
    return (x - mean) * (gamma / xp.sqrt(variance + epsilon)) + beta, mean, variance


class _Saved(NamedTuple):
    """The only large residual is the input. The backward pass centres it again."""

    x: Array
    gamma: Array
    mean: Array
    inverse_std: Array
    cells: Array  # How many values each statistic counts.
    rows: Array | None


def _batch_norm_forward(
    backend: Backend, x: Array, gamma: Array, beta: Array, epsilon: Array, rows: Array | None
) -> tuple[tuple[Array, Array, Array], _Saved]:
    real_rows = jnp.asarray(x.shape[0] if rows is None else rows.sum(), epsilon.dtype)
    cells = jnp.maximum(real_rows * math.prod(x.shape[2:]), 1)
    wide = map(upcast, (channels_last(x), gamma, beta))
    y, mean, variance = run_formula(backend, _normalized_batch, *wide, epsilon, cells, rows)
    saved = _Saved(x, gamma, mean, 1 / jnp.sqrt(variance + epsilon), cells, rows)
    return (channels_first(y.astype(x.dtype)), mean, variance), saved


def _batch_norm_backward(
    backend: Backend, saved: _Saved, cotangents: tuple[Array, Array, Array]
) -> tuple[Array | None, ...]:
    x, gamma, mean, inverse_std, cells, rows = saved
    dy, dmean, dvariance = cotangents
    dy, scale = upcast(channels_last(dy)), gamma * inverse_std

    dbeta = channel_sum(dy)
    centred = channels_last(x) - (mean + dependent_zero(dbeta))
    dgamma = channel_sum(dy * centred) * inverse_std
    dspread = -0.5 * dgamma * scale * inverse_std  # With respect to variance + epsilon.
    # A real row also acts through the mean (by 1 / n) and the variance (by 2 (x - mean) / n).
    indirect = (dmean - dbeta * scale) / cells + centred * (2 * (dvariance + dspread) / cells)
    dx = channels_first((dy * scale + _real_rows(JAX_NAMESPACE, indirect, rows)).astype(x.dtype))
    return dx, dgamma.astype(x.dtype), dbeta.astype(x.dtype), dspread.sum(), None


_batch_norm = Primitive("batch_norm", _batch_norm_forward, _batch_norm_backward)
