"""Algorithms that suit XLA on every platform."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core import Backend
from burnjax.ops.base import kernels
from burnjax.ops.base.layout import ImageLayout

_REFERENCE = Backend()


def matmul_nt(backend: Backend, x: Array, y: Array) -> Array:
    """With leading dims, XLA would copy `y` to transpose it."""
    return jnp.einsum("...mk,...nk->...mn", x, y)


def image_layout(backend: Backend) -> ImageLayout:
    return ImageLayout(has_channels_last=True)


def delay(backend: Backend, x: Array, until: Array) -> Array:
    held: Array = lax.optimization_barrier((x, until))[0]
    return held


def conv_input_grad(backend: Backend, *args: Any) -> Array:
    """XLA's own convolution, since the rules for `conv` were not timed on a gradient's shapes."""
    return kernels.conv_input_grad.plain(_REFERENCE, *args)


def conv_weight_grad(backend: Backend, *args: Any) -> Array:
    return kernels.conv_weight_grad.plain(_REFERENCE, *args)
