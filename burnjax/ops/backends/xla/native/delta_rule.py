"""The gated delta rule, and the short convolution before it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend
from burnjax.ops.backends.xla.native.library import call, can_run
from burnjax.ops.base.kernels.delta_rule import DeltaRuleInputs


def supports(inputs: DeltaRuleInputs, *_: Any) -> bool:
    return can_run(*inputs)


def fwd(
    backend: Backend, inputs: DeltaRuleInputs, scale: float, normalize: bool, used: Any = None
) -> tuple[Array, Array]:
    batch, _, heads, d_value = inputs.value.shape
    state = (batch, heads, inputs.key.shape[3], d_value) if not used or used[1] else None
    arrays = *inputs, jnp.float32(scale)
    y, last = call("delta_rule_fwd", arrays, [inputs.value.shape, state], [normalize])
    return y.astype(inputs.value.dtype), last


def bwd(
    backend: Backend,
    inputs: DeltaRuleInputs,
    dy: Array,
    dlast: Array,
    scale: float,
    normalize: bool,
) -> DeltaRuleInputs:
    arrays = *inputs, jnp.float32(scale), dy, dlast
    shapes = [None if x is None else x.shape for x in inputs]
    grads = zip(inputs, call("delta_rule_bwd", arrays, shapes, [normalize]), strict=True)
    return DeltaRuleInputs._make(None if x is None else dx.astype(x.dtype) for x, dx in grads)


def supports_conv(x: Array, weight: Array, positions: Array | None, *_: Any) -> bool:
    return can_run(x, weight) and (positions is None or positions.dtype == jnp.int32)


def conv_fwd(backend: Backend, x: Array, weight: Array, positions: Array | None) -> Array:
    return call("short_conv_fwd", [x, weight, positions], [x.shape], [len(weight)])[0]


def conv_bwd(
    backend: Backend, x: Array, weight: Array, positions: Array | None, dy: Array
) -> tuple[Array, Array]:
    shapes = [x.shape, weight.shape]
    dx, dweight = call("short_conv_bwd", [x, weight, positions, dy], shapes, [len(weight)])
    return dx, dweight
