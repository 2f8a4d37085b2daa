"""The fused loss: cuBLAS makes a block of logits, which Triton turns into weights in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from burnjax.core import Backend
from burnjax.ops.backends.xla.accelerator import cross_entropy as large_blocks
from burnjax.ops.backends.xla.cuda.launch import can_run, launch, power_of_two
from burnjax.ops.backends.xla.partitioning import Split
from burnjax.ops.base.kernels.cross_entropy import Head, Logits, LogSumExpStats
from burnjax.ops.base.kernels.kernel import block_size

SPLIT = Split((Logits("r.", ".", "r", "."),), ("r", "r."))  # type: ignore[arg-type]
_LOGIT_BYTES = 2**30  # Each block reads the whole weight again, and a pass holds only one.
_BLOCK, _VALUES_PER_WARP, _EXAMPLE_ROWS = 8192, 512, 5


def supports_head(head: Head, cotangent: Array) -> bool:
    return can_run(head.rows, head.bias)


def with_grads(backend: Backend, head: Head, cotangent: Array) -> tuple[LogSumExpStats, Any]:
    return large_blocks.with_grads(backend, head, cotangent, _LOGIT_BYTES)


def supports(logits: Logits) -> bool:
    return can_run(logits.products, logits.bias)


def softmax_weights(
    backend: Backend, logits: Logits, used: Any = None
) -> tuple[LogSumExpStats, Array]:
    rows, stride = logits.products.shape
    block = power_of_two(min(stride, block_size(backend, _BLOCK)))
    statistic, overwrites = ShapeDtypeStruct((rows,), jnp.float32), used is None or used[1]
    arguments = {"logits": logits.products, "bias": logits.bias, "labels": logits.labels}
    sizes = {"CLASSES": logits.classes.value, "STRIDE": stride, "BLOCK": block}
    weights = ShapeDtypeStruct((rows, stride), logits.products.dtype)
    found = launch(
        "cross_entropy.softmax_weights",
        (rows,),
        arguments | sizes | {"OVERWRITES": overwrites},
        dict.fromkeys(LogSumExpStats._fields, statistic)
        | ({"logits": weights} if overwrites else {}),
        warps=max(block // _VALUES_PER_WARP, 1),
        stages=1,
    )
    stats = LogSumExpStats._make(found[name] for name in LogSumExpStats._fields)
    return stats, found.get("logits", logits.products)


def example(key: Array, logits: Logits) -> tuple[Logits]:
    keys, stride, bias = jax.random.split(key, 3), logits.products.shape[1], logits.bias
    drawn = logits._replace(
        products=3 * jax.random.normal(keys[0], (_EXAMPLE_ROWS, stride), logits.products.dtype),
        bias=None if bias is None else jax.random.normal(keys[1], bias.shape, bias.dtype),
        labels=jax.random.randint(
            keys[2], (_EXAMPLE_ROWS,), 0, logits.classes.value, logits.labels.dtype
        ),
    )
    return (drawn,)
