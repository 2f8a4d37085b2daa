"""Passing a weight to a kernel as it is stored, with no copy in float32."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from burnjax.ops.backends.xla.blocks import is_static
from burnjax.ops.backends.xla.native.library import call, can_run

_BITS = {"bfloat16": 16, "int8": 8, "uint8": 4}
_WIDEST_VECTOR = 16


def can_run_quantized(data: Array, *floats: Array | None) -> bool:
    return is_static(data) and data.shape[-1] % _WIDEST_VECTOR == 0 and can_run(*floats)


def product(
    kernel: str,
    x: Array,
    weight: Array,
    scale: Array | None,
    columns: int,
    more: Sequence[Array | None] = (),
    options: Sequence[int] = (),
    rows: int | None = None,
) -> Array:
    """Call a kernel that takes `x`, a `Weight` of `csrc/weight.h`, and then `more`."""
    if x.dtype != weight.dtype == jnp.bfloat16:
        weight = weight.astype(jnp.float32)
    stored = weight if scale is None else lax.collapse(weight, weight.ndim - 2)
    bits, shape = _BITS.get(weight.dtype.name, 32), (rows or len(x), columns)
    inputs = [x, stored, scale, *more]
    return call(kernel, inputs, [shape], [*options, bits], as_stored=[0, 1], stored_results=[0])[0]
