"""The `xla` backend: for each kernel, the fastest known algorithm for the platform and shape."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backends import Autodiff, Backend
from burnjax.ops import attending, convolution, linear_loss, pooling
from burnjax.ops.attending import Attended, Gradients, Inputs
from burnjax.ops.linear_loss import Head, Summary
from burnjax.ops.tuned import attention, choosing, cudnn, early_grads, flattening
from burnjax.ops.windows import Window, Windows

T = TypeVar("T")

_MOST_POOL_TAPS = 8


def create_backend() -> Backend:
    return Autodiff(Xla())


class Xla(Backend):
    """Replaces the kernels that XLA runs slowly on a CPU, and attention on a GPU."""

    def row_products(self, x: Array, y: Array) -> Array:
        return jnp.einsum("...mk,...nk->...mn", x, y)

    def conv(self, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
        plain = functools.partial(convolution.conv.plain, self, windows=windows, groups=groups)
        algorithm = choosing.forward(x, weight, windows, groups)
        if algorithm is None:
            return plain(x, weight)
        return _on_cpu(functools.partial(algorithm, windows=windows), plain, x, weight)

    def conv_grads(
        self, x: Array, weight: Array, dy: Array, windows: Windows, groups: int
    ) -> tuple[Array, Array]:
        plain = functools.partial(
            convolution.conv_grads.plain, Backend(), windows=windows, groups=groups
        )
        algorithm = choosing.backward(x, weight, windows, groups)
        if algorithm is None:
            return plain(x, weight, dy)
        return _on_cpu(functools.partial(algorithm, windows=windows), plain, x, weight, dy)

    def simple_attention(
        self,
        general: Callable[..., Array],
        operands: tuple[Array, Array, Array],
        scale: float,
        causal: bool,
    ) -> Array:
        if not cudnn.suits(*operands, scale, causal):
            return general(*operands)
        fused = functools.partial(cudnn.attention, scale=scale, causal=bool(causal))
        chosen: Array = lax.platform_dependent(*operands, cuda=fused, default=general)
        return chosen

    def attend(self, inputs: Inputs, quiet: bool) -> Attended:
        plain = functools.partial(attending.attend.plain, self, quiet=quiet)
        if not attention.suits(inputs):
            return plain(inputs)
        return _on_cpu(functools.partial(attention.attend, plain), plain, inputs)

    def attend_grads(self, inputs: Inputs, saved: Attended, dy: Array) -> Gradients:
        plain = functools.partial(attending.attend_grads.plain, self)
        if not attention.suits(inputs):
            return plain(inputs, saved, dy)
        return _on_cpu(functools.partial(attention.grads, plain), plain, inputs, saved, dy)

    def summarize_logits(self, head: Head, guess: Array | None) -> tuple[Summary, Any]:
        if guess is None or not early_grads.suits(head):
            return linear_loss.summarize_logits.plain(self, head, guess)
        return early_grads.summarize(head, guess)

    def summary_grads(self, early: Any, *arguments: Any) -> linear_loss.Gradients:
        plain = functools.partial(linear_loss.summary_grads.plain, self, None)
        return plain(*arguments) if early is None else early_grads.grads(plain, early, *arguments)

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


def _on_cpu(tuned: Callable[..., T], plain: Callable[..., T], *arrays: Any) -> T:
    """Choose by the platform being compiled for, which need not be the default one."""
    chosen: T = lax.platform_dependent(*arrays, cpu=tuned, default=plain)
    return chosen
