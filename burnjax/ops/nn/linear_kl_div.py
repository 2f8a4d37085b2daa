"""The KL divergence between two linear layers' softmaxes, a block of classes at a time."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.autocast import autocast_float32
from burnjax.ops.base.kernels.cross_entropy import ClassBlocks, Head, classes_per_block
from burnjax.ops.base.primitive import PrunedPrimitive
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.matmul import linear_operands
from burnjax.ops.tensor.shape import with_shape


def linear_kl_div(
    hidden: ArrayLike,
    weight: ArrayLike,
    target_hidden: ArrayLike,
    target_weight: ArrayLike,
    bias: ArrayLike | None = None,
    target_bias: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """Return each row's `KL(target || own)`, between the softmaxes of two linear layers' logits.

    Like `linear_cross_entropy`, both passes take the logits in blocks. It is distillation's loss,
    with the teacher as the target. The result is `[...]`.

    Args:
        hidden: `[..., features]`.
        weight: `[features, classes]`.
        target_hidden: `[..., target_features]`.
        target_weight: `[target_features, classes]`.
        bias: `[classes]`.
        target_bias: `[classes]`.
        dtype: That of the result, by default the inputs'. Sums are in at least float32.

    >>> x = jnp.ones((1, 2))
    >>> round(ops.linear_kl_div(x, jnp.zeros((2, 2)), x, 50 * jnp.eye(2).at[1].set(0)).item(), 4)
    0.6931
    """
    op = "linear_kl_div"
    own = linear_operands(op, hidden, weight, bias)
    target = linear_operands(op, target_hidden, target_weight, target_bias)
    shape, other = ((*x.shape[:-1], matrix.shape[1]) for x, matrix, _ in (own, target))
    if shape != other or not shape[-1]:
        raise ValueError(
            f"{op} got logits of shape {shape} and target logits of shape {other}, but expected "
            "one shape, with at least one class."
        )
    rows = math.prod(shape[:-1])
    flat = [y for x, w, b in (own, target) for y in (with_shape(x, rows, w.shape[0]), w, b)]
    dtype = autocast_float32(own[0]).dtype if dtype is None else dtype
    return cast(with_shape(_linear_kl_div(*flat), *shape[:-1]), dtype)


def _blocks_of(backend: Backend, arrays: Any) -> list[ClassBlocks]:
    heads = [Head(x, w.T, b, jnp.zeros(len(x), jnp.int32)) for x, w, b in (arrays[:3], arrays[3:])]
    return [ClassBlocks(backend, head, min(map(classes_per_block, heads))) for head in heads]


def _logits(blocks: list[ClassBlocks], start: Array) -> tuple[Array, Array]:
    """Return a block's own and target logits, stacked, and which of its classes are new."""
    (own, classes), (target, _) = (each.logits(start) for each in blocks)
    return jnp.stack([own, target.astype(own.dtype)]), classes >= 0


def _forward(backend: Backend, *arrays: Any) -> tuple[Array, Any]:
    blocks = _blocks_of(backend, arrays)

    def step(sums: tuple[Array, Array, Array], start: Array) -> tuple[Any, None]:
        tops, totals, gap = sums
        logits, is_new = _logits(blocks, start)
        new_tops = jnp.maximum(tops, lax.stop_gradient(logits.max(2)))
        weights = jnp.where(is_new, jnp.exp(logits - new_tops[..., None]), 0)
        decay = jnp.exp(tops - new_tops)
        gaps = jnp.where(weights[1] == 0, 0, logits[1] - logits[0])  # Both may be -inf.
        return (
            new_tops,
            totals * decay + weights.sum(2),
            gap * decay[1] + (weights[1] * gaps).sum(1),
        ), None

    zeros = jnp.stack([jnp.zeros_like(upcast(arrays[0]).sum(1))] * 2)
    start = zeros + np.finfo(zeros.dtype).min, zeros, zeros[0]
    tops, totals, gap = lax.scan(step, start, blocks[0].starts)[0]
    log_totals, mean_gap = tops + jnp.log(totals), gap / totals[1]
    return mean_gap - log_totals[1] + log_totals[0], (arrays, log_totals, mean_gap)


def _backward(backend: Backend, saved: Any, dy: Array) -> tuple[Array | None, ...]:
    arrays, log_totals, mean_gap = saved
    blocks = _blocks_of(backend, arrays)

    def step(grads: Any, start: Array) -> tuple[Any, None]:
        logits, is_new = _logits(blocks, start)
        q, p = jnp.where(is_new, jnp.exp(logits - log_totals[..., None]), 0)
        gaps = jnp.where(p == 0, 0, logits[1] - logits[0] - mean_gap[:, None])
        dlogits = dy[:, None] * (q - p), dy[:, None] * p * gaps
        return [
            x.with_grads(g, d, start) for x, g, d in zip(blocks, grads, dlogits, strict=True)
        ], None

    grads = lax.scan(step, [each.zero_grads() for each in blocks], blocks[0].starts)[0]
    return tuple(
        grad
        for (drows, dtable, dbias), rows in zip(grads, arrays[::3], strict=True)
        for grad in (drows.astype(rows.dtype), dtable.T, dbias)
    )


_linear_kl_div = PrunedPrimitive("linear_kl_div", _forward, _backward)
