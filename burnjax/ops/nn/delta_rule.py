"""Linear attention by the gated delta rule, and the short convolution that comes before it."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, check_rank, check_shape, floats, operand, scalar
from burnjax.core.backend_registry import Backend
from burnjax.ops.base import kernels, key_ranges
from burnjax.ops.base.kernels.delta_rule import DeltaRuleInputs
from burnjax.ops.base.primitive import Primitive
from burnjax.ops.tensor.arithmetic import mul_scalar
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.indexing import mask_fill

_OP = "gated_delta_rule"


def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    normalize_qk: bool = False,
    mask_pad: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The gated delta rule: linear attention whose state is a matrix for each head.

    At each step, with `q`, `k` and `v` as row vectors:

        state = exp(log_decay) * state
        state = state + beta * k.T @ (v - k @ state)
        y = scale * q @ state

    It runs in chunks, in time and memory linear in the steps, and in at least float32.

    Args:
        query: `[batch, steps, key_heads, d_key]`, like `key`.
        value: `[batch, steps, heads, d_value]`. `key_heads` divides `heads`, and each key head
            serves a run of value heads.
        log_decay: `[batch, steps, heads]`, at most 0. Often called `g`.
        beta: `[batch, steps, heads]`: the strength of each update, usually from 0 to 1.
        state: `[batch, heads, d_key, d_value]`, from earlier steps. By default, zeros.
        scale: By default, `1 / sqrt(d_key)`.
        normalize_qk: First divides each query and key `x` by `sqrt(sum(x²) + 1e-6)`. Keys that are
            longer than 1 can make the state grow without bound.
        mask_pad: `[batch, steps]`. A step where it is true gives zeros and changes nothing, even
            if it holds NaN.
        segment_ids: `[batch, steps]` ints, for packed documents: each run of equal ids but the
            first starts from a state of zeros.

    Returns:
        The output, in the shape of `value`, and the last state, in at least float32.

    >>> ones, value = jnp.ones((1, 2, 1, 1)), jnp.array([4.0, 8.0]).reshape(1, 2, 1, 1)
    >>> y, state = ops.gated_delta_rule(ones, ones, value, 0 * ones[..., 0], ones[..., 0] / 2)
    >>> y.ravel().tolist(), state.item()
    ([2.0, 5.0], 5.0)
    """
    q, k, v = floats(_OP, query=query, key=key, value=value)
    _check_heads(q, k, v)
    (batch, steps, heads, d_value), d_key = v.shape, k.shape[3]

    def widened(name: str, x: ArrayLike, *shape: int) -> Array:
        return cast(_checked(name, x, FLOATS, *shape), jnp.promote_types(v.dtype, jnp.float32))

    g = widened("log_decay", log_decay, batch, steps, heads)
    beta = widened("beta", beta, batch, steps, heads)
    if state is not None:
        state = widened("state", state, batch, heads, d_key, d_value)
    if mask_pad is not None:
        mask_pad = _checked("mask_pad", mask_pad, ("bool",), batch, steps)
        q, k, v = (mask_fill(x, mask_pad[..., None, None], 0) for x in (q, k, v))
        g, beta = (mask_fill(x, mask_pad[..., None], 0) for x in (g, beta))
    if segment_ids is not None:
        ids = _checked("segment_ids", segment_ids, ("int",), batch, steps)
        g = mask_fill(g, _starts_again(ids, mask_pad)[..., None], -math.inf)
    scale = 1 / math.sqrt(max(d_key, 1)) if scale is None else scalar(_OP, "scale", scale)
    is_traced = not isinstance(scale, float)  # It may then need a gradient.
    options = {"scale": 1.0 if is_traced else scale, "normalize": bool(normalize_qk)}
    y, state = _delta_rule(q, k, v, g, beta, state, **options)
    return mul_scalar(y, scale) if is_traced else y, state


def _checked(name: str, x: ArrayLike, kinds: Any, *shape: int) -> Array:
    array = operand(_OP, x, kinds, name)
    check_shape(_OP, name, array, shape)
    return array


def _check_heads(query: Array, key: Array, value: Array) -> None:
    for name, array in (("query", query), ("key", key), ("value", value)):
        check_rank(_OP, name, array, "batch", "steps", "heads", "dim")
    fits = query.shape == key.shape and key.shape[:2] == value.shape[:2]
    if not fits or key.shape[2] == 0 or value.shape[2] % key.shape[2]:
        raise ValueError(
            f"{_OP} got query {query.shape}, key {key.shape} and value {value.shape}, but expected "
            "a query and a key of (batch, steps, h, d_key) and a value of (batch, steps, heads, "
            "d_value), where h divides heads. Unlike in attention, the steps come before the heads."
        )


def _starts_again(segment_ids: Array, mask_pad: Array | None) -> Array:
    """Mark each real step whose last real step before it lies in another run."""
    runs = key_ranges.segments(segment_ids).start + 1
    if mask_pad is not None:
        runs = lax.cummax(jnp.where(mask_pad, 0, runs), 1)
    before = jnp.pad(runs, [(0, 0), (1, 0)])[:, :-1]
    return (runs != before) & (before > 0)


def _delta_rule_forward(backend: Backend, *arrays: Any, scale: float, normalize: bool) -> Any:
    inputs = DeltaRuleInputs(*arrays)
    return kernels.delta_rule_fwd(backend, inputs, scale, normalize), inputs


def _delta_rule_backward(
    backend: Backend, inputs: DeltaRuleInputs, cotangents: Any, scale: float, normalize: bool
) -> tuple[Array | None, ...]:
    dy, dstate = cotangents
    return tuple(kernels.delta_rule_bwd(backend, inputs, dy, dstate, scale, normalize))


_delta_rule: Primitive[tuple[Array, Array]] = Primitive(
    _OP, _delta_rule_forward, _delta_rule_backward
)


def _short_conv_forward(backend: Backend, *arrays: Any) -> tuple[Array, Any]:
    return kernels.short_conv_fwd(backend, *arrays), arrays


def _short_conv_backward(backend: Backend, arrays: Any, dy: Array) -> tuple[Array | None, ...]:
    x, weight, positions = arrays
    return *kernels.short_conv_bwd(backend, x, weight, positions, dy), None


# Takes the arguments of `kernels.short_conv_fwd`.
short_conv = Primitive("short_conv", _short_conv_forward, _short_conv_backward)
