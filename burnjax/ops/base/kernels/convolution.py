"""Convolution over any number of spatial dims, with channels last.

XLA drops an unused result of jnp code, but not of a foreign call. So each gradient is a kernel.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for
from burnjax.ops.base.windows import (
    Window,
    Windows,
)

Shaped = Array | jax.ShapeDtypeStruct  # Only its shape and dtype are read.


@Kernel
def conv(backend: Backend, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """`[batch, *size, in]` and `[out, in / groups, *kernel]` give `[batch, *positions, out]`."""
    image_dims = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return lax.conv_general_dilated(
        x,
        weight,
        window_strides=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        lhs_dilation=[window.spacing for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=lax.ConvDimensionNumbers(image_dims, tuple(range(x.ndim)), image_dims),
        feature_group_count=groups,
    )


@Kernel
def conv_input_grad(
    backend: Backend, x: Shaped, weight: Array, windows: Windows, groups: int, dy: Array
) -> Array:
    """The gradient of `conv` for `x`, which is also the transposed convolution of `dy`."""
    # Convolve `dy`, spread out by the stride, with the weight mirrored and turned around.
    outputs, inputs, *kernel = weight.shape
    turned = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    turned = turned.reshape(groups * inputs, outputs // groups, *kernel)
    reverse = tuple(
        Window(
            window.size,
            dilation=window.dilation,
            before=window.span - 1 - window.before,
            after=window.span - 1 - window.after + window.slack(length) % window.stride,
            spacing=window.stride,
        )
        for window, length in zip(windows, x.shape[1:-1], strict=True)
    )
    return conv(backend, dy, jnp.flip(turned, range(2, dy.ndim)), reverse, groups)


@Kernel
def conv_weight_grad(
    backend: Backend, x: Array, weight: Shaped, windows: Windows, groups: int, dy: Array
) -> Array:
    """The gradient of `conv` for `weight`."""
    # Convolve `x` with `dy`. Batch and channels swap roles, as do stride and dilation.
    batch, *size, channels = x.shape
    by_channel = jnp.moveaxis(x.reshape(batch, *size, groups, channels // groups), (-1, 0), (0, -1))
    by_channel = by_channel.reshape(channels // groups, *size, groups * batch)
    swapped = tuple(
        Window(
            window.count(length),
            stride=window.dilation,
            dilation=window.stride,
            before=window.before,
            after=window.after - window.slack(length) % window.stride,
        )
        for window, length in zip(windows, size, strict=True)
    )
    return jnp.moveaxis(conv(backend, by_channel, jnp.moveaxis(dy, -1, 0), swapped, groups), -1, 0)


@shortcut_for(conv_input_grad, conv_weight_grad)
@Kernel
def conv_grads(
    backend: Backend, x: Array, weight: Array, windows: Windows, groups: int, dy: Array
) -> tuple[Array, Array]:
    """Both gradients of `conv`, for an algorithm in which they share work."""
    arguments = x, weight, windows, groups, dy
    return conv_input_grad(backend, *arguments), conv_weight_grad(backend, *arguments)
