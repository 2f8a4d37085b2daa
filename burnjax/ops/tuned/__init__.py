"""The `xla` backend: for each kernel, the fastest known algorithm for the platform and shape."""

import functools
from collections.abc import Callable

from jax import Array, lax

from burnjax.core.backends import Autodiff, Backend
from burnjax.ops import convolution, pooling
from burnjax.ops.tuned import flattening, im2col
from burnjax.ops.windows import Window, Windows

_MOST_POOL_TAPS = 8


def create_backend() -> Backend:
    return Autodiff(Xla())


class Xla(Backend):
    """Replaces the kernels that XLA runs slowly on a CPU."""

    def conv(self, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
        plain = functools.partial(convolution.conv.plain, self, windows=windows, groups=groups)
        # Copying out the patches pays only if enough output channels share them.
        if not im2col.suits(x, windows, groups) or weight.shape[0] < weight.shape[1]:
            return plain(x, weight)
        return _on_cpu(functools.partial(im2col.conv, windows=windows), plain, x, weight)

    def conv_weight_grad(self, x: Array, dy: Array, windows: Windows, groups: int) -> Array:
        def plain(x: Array, dy: Array) -> Array:
            return convolution.conv_weight_grad.plain(Backend(), x, dy, windows, groups)

        if not im2col.suits(x, windows, groups):
            return plain(x, dy)
        return _on_cpu(functools.partial(im2col.weight_grad, windows=windows), plain, x, dy)

    def reshaped(self, x: Array, shape: tuple[int, ...]) -> Array:
        def plain(x: Array) -> Array:
            return x.reshape(shape)

        if flattening.suits(x.shape, shape):
            return _on_cpu(flattening.flatten, plain, x)
        if flattening.suits(shape, x.shape):
            return _on_cpu(functools.partial(flattening.unflatten, shape=shape), plain, x)
        return plain(x)

    def window_max(self, x: Array, axis: int, window: Window) -> Array:
        plain = functools.partial(pooling.window_max.plain, self, axis=axis, window=window)
        if window.size > _MOST_POOL_TAPS:
            return plain(x)
        return _on_cpu(functools.partial(pooling.running_max, axis=axis, window=window), plain, x)


def _on_cpu(tuned: Callable[..., Array], plain: Callable[..., Array], *arrays: Array) -> Array:
    """Choose by the platform being compiled for, which need not be the default one."""
    chosen: Array = lax.platform_dependent(*arrays, cpu=tuned, default=plain)
    return chosen
