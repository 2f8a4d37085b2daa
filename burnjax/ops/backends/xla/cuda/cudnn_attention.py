"""cuDNN's fused attention, for 16-bit inputs. Its gradient is cuDNN's own."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Backend

_Operands = tuple[Array, Array, Array]

_MIN_COMPUTE_CAPABILITY = 8.0


def attention(query: Array, key: Array, value: Array, scale: float, causal: bool) -> Array:
    by_step = (x.swapaxes(1, 2) for x in (query, key, value))
    y = jax.nn.dot_product_attention(
        *by_step, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return y.swapaxes(1, 2)


def run(
    backend: Backend, general: Callable[..., Array], operands: _Operands, scale: float, causal: bool
) -> Array:
    return attention(*operands, scale, bool(causal))


def supports(
    general: Callable[..., Array], operands: _Operands, scale: float, causal: bool
) -> bool:
    query, key, value = operands
    if (
        query.dtype not in (jnp.bfloat16, jnp.float16)
        or not all(isinstance(size, int) and size > 1 for size in (*query.shape[2:], key.shape[2]))
        or key.shape != value.shape
        or (causal and query.shape[2] != key.shape[2])  # cuDNN aligns its mask at the top left.
        or not _has_a_recent_gpu()
    ):
        return False
    try:  # JAX raises while tracing if cuDNN is absent, or cannot take these sizes.
        jax.eval_shape(functools.partial(attention, scale=scale, causal=causal), query, key, value)
    except (RuntimeError, ValueError):
        return False
    return True


def _has_a_recent_gpu() -> bool:
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
