"""The `xla` backend: for each kernel, the fastest known algorithm for the platform and shape."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from burnjax.core.backend_registry import Autodiff, Backend
from burnjax.ops.backends.xla import dispatch
from burnjax.ops.backends.xla.cpu import attention, cross_entropy, flatten
from burnjax.ops.backends.xla.cuda import cudnn_attention
from burnjax.ops.base.windows import Window, Windows
from burnjax.ops.nn import attention as plain_attention
from burnjax.ops.nn import conv as plain_conv
from burnjax.ops.nn import linear_cross_entropy, pooling
from burnjax.ops.nn.attention import AttentionGrads, AttentionInputs, AttentionOutputs
from burnjax.ops.nn.linear_cross_entropy import Head, LogSumExpStats

T = TypeVar("T")

_MAX_POOL_TAPS = 8


def create_backend() -> Backend:
    return Autodiff(Xla())


class Xla(Backend):
    """Replaces the kernels that XLA runs slowly on a CPU, and attention on a GPU."""

    def matmul_nt(self, x: Array, y: Array) -> Array:
        return jnp.einsum("...mk,...nk->...mn", x, y)

    def conv(self, x: Array, weight: Array, windows: Windows, groups: int) -> Array:
        plain = functools.partial(plain_conv.conv.plain, self, windows=windows, groups=groups)
        algorithm = dispatch.forward(x, weight, windows, groups)
        if algorithm is None:
            return plain(x, weight)
        return _on_cpu(functools.partial(algorithm, windows=windows), plain, x, weight)

    def conv_grads(
        self, x: Array, weight: Array, dy: Array, windows: Windows, groups: int
    ) -> tuple[Array, Array]:
        plain = functools.partial(
            plain_conv.conv_grads.plain, Backend(), windows=windows, groups=groups
        )
        algorithm = dispatch.backward(x, weight, windows, groups)
        if algorithm is None:
            return plain(x, weight, dy)
        return _on_cpu(functools.partial(algorithm, windows=windows), plain, x, weight, dy)

    def fused_attention(
        self,
        general: Callable[..., Array],
        operands: tuple[Array, Array, Array],
        scale: float,
        causal: bool,
    ) -> Array:
        if not cudnn_attention.supports(*operands, scale, causal):
            return general(*operands)
        fused = functools.partial(cudnn_attention.attention, scale=scale, causal=bool(causal))
        chosen: Array = lax.platform_dependent(*operands, cuda=fused, default=general)
        return chosen

    def attention_fwd(self, inputs: AttentionInputs, quiet: bool) -> AttentionOutputs:
        plain = functools.partial(plain_attention.attention_fwd.plain, self, quiet=quiet)
        if not attention.supports(inputs):
            return plain(inputs)
        return _on_cpu(functools.partial(attention.attend, plain), plain, inputs)

    def attention_bwd(
        self, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
    ) -> AttentionGrads:
        plain = functools.partial(plain_attention.attention_bwd.plain, self)
        if not attention.supports(inputs):
            return plain(inputs, saved, dy)
        return _on_cpu(functools.partial(attention.grads, plain), plain, inputs, saved, dy)

    def linear_logsumexp_fwd(
        self, head: Head, expected_cotangent: Array | None
    ) -> tuple[LogSumExpStats, Any]:
        if expected_cotangent is None or not cross_entropy.supports(head):
            return linear_cross_entropy.linear_logsumexp_fwd.plain(self, head, expected_cotangent)
        return cross_entropy.summarize(head, expected_cotangent)

    def linear_logsumexp_bwd(self, early: Any, *arguments: Any) -> linear_cross_entropy.Gradients:
        plain = functools.partial(linear_cross_entropy.linear_logsumexp_bwd.plain, self, None)
        return plain(*arguments) if early is None else cross_entropy.grads(plain, early, *arguments)

    def reshaped(self, x: Array, shape: tuple[int, ...]) -> Array:
        def plain(x: Array) -> Array:
            return x.reshape(shape)

        if flatten.supports(x.shape, shape):
            return _on_cpu(flatten.flatten, plain, x)
        if flatten.supports(shape, x.shape):
            return _on_cpu(functools.partial(flatten.unflatten, shape=shape), plain, x)
        return plain(x)

    def window_max(self, x: Array, axis: int, window: Window) -> Array:
        plain = functools.partial(pooling.window_max.plain, self, axis=axis, window=window)
        if window.size > _MAX_POOL_TAPS:
            return plain(x)
        return _on_cpu(functools.partial(pooling.running_max, axis=axis, window=window), plain, x)


def _on_cpu(tuned: Callable[..., T], plain: Callable[..., T], *arrays: Any) -> T:
    """Choose by the platform being compiled for, which need not be the default one."""
    chosen: T = lax.platform_dependent(*arrays, cpu=tuned, default=plain)
    return chosen
