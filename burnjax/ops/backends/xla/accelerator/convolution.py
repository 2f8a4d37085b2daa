"""A convolution's gradients in the forms that XLA gives to cuDNN's backward calls."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.backends.xla.blocks import is_static, over_rows
from burnjax.ops.base import kernels
from burnjax.ops.base.kernels.convolution import Shaped
from burnjax.ops.base.windows import Windows


def input_grad(
    backend: Backend, x: Shaped, weight: Array, windows: Windows, groups: int, dy: Array
) -> Array:
    # Or the forward pass would keep its copy of the weight in cuDNN's layout.
    weight, _ = lax.optimization_barrier((weight, dy))

    def conv(x: Array) -> Array:
        return kernels.conv.plain(backend, x, weight, windows, groups)

    dx: Array = jax.linear_transpose(conv, jnp.zeros_like(dy, shape=x.shape))(dy)[0]
    return dx


def weight_grad(
    backend: Backend, x: Array, weight: Shaped, windows: Windows, groups: int, dy: Array
) -> Array:
    def summed(x: Array, dy: Array) -> tuple[None, Array]:
        def conv(weight: Array) -> Array:
            return kernels.conv.plain(backend, x, weight, windows, groups)

        return None, jax.linear_transpose(conv, jnp.zeros_like(dy, shape=weight.shape))(dy)[0]

    # With groups, XLA would gather a sharded batch.
    is_by_shard = groups > 1 and is_static(x, dy)
    _, dweight = (
        over_rows(backend, summed, [x, dy], max_rows=len(x)) if is_by_shard else summed(x, dy)
    )
    # Left in cuDNN's layout, it would draw the optimizer's state into that too, and back.
    flat: Array = lax.optimization_barrier(dweight.ravel())
    return flat.reshape(weight.shape)
