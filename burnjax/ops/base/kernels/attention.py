"""Attention, and its backward pass, which makes the weights again instead of keeping them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from burnjax.core.backend_registry import Backend
from burnjax.ops.base.dropout_mask import drop_by_row
from burnjax.ops.base.kernels.general import matmul, matmul_nt, run_formula
from burnjax.ops.base.kernels.kernel import Kernel, shortcut_for
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.shapes import unbroadcast


class AttentionInputs(NamedTuple):
    """All arrays but the scalars have four dims, so a backend can cut them into blocks."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    softcap: Array | None
    mask: Array | None
    dropout_key: Array | None
    prob: Array
    last_key: Array | None  # For each query, the last key that the causal mask lets it see.
    row: Array | None  # For each query, a number that decides its dropout.

    def grouped(self, x: Array) -> Array:
        """Join the heads that share a key head into one long sequence of queries."""
        batch, heads, length, width = x.shape
        return x.reshape(batch, self.key.shape[1], heads // self.key.shape[1] * length, width)

    def by_head(self, backend: Backend, multiply: Any, x: Array, shared: Array) -> Array:
        """Multiply each head's matrix by that of its key head."""
        product: Array = multiply(backend, self.grouped(x), shared)
        return product.reshape(*x.shape[:3], product.shape[3])

    def dropped(self, backend: Backend, x: Array) -> Array:
        if self.dropout_key is None or self.row is None:
            return x
        return drop_by_row(backend, x, self.dropout_key, self.prob, self.row)

    def scores(self, backend: Backend) -> tuple[Array | None, ...]:
        """Return the arguments of `_adjusted`."""
        scores, hidden = self.by_head(backend, matmul_nt, self.query, self.key), self.mask
        if self.last_key is not None:
            future = jnp.arange(self.key.shape[2]) > self.last_key
            hidden = future if hidden is None else hidden | future
        return scores, self.softcap, hidden, self.bias


class AttentionOutputs(NamedTuple):
    """The backward pass makes the weights again from these, as `exp(score - row_max) / row_sum`."""

    y: Array
    row_max: Array
    row_sum: Array


class AttentionGrads(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    softcap: Array | None


def _adjusted(
    xp: Namespace, scores: XpArray, softcap: XpArray, hidden: XpArray, bias: XpArray
) -> XpArray:
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return scores if hidden is None else xp.where(hidden, -math.inf, scores)


def _exponentials(
    xp: Namespace, *adjusting: XpArray, quiet: bool
) -> tuple[XpArray, XpArray, XpArray]:
    scores = _adjusted(xp, *adjusting)
    if scores.shape[-1] == 0:
        row_max = xp.sum(scores, axis=-1, keepdims=True)
    else:
        row_max = xp.stop_gradient(xp.max(scores, axis=-1, keepdims=True))
    row_max = xp.where(row_max < 0 if quiet else row_max == -math.inf, 0, row_max)
    weights = xp.exp(scores - row_max)
    row_sum = xp.sum(weights, axis=-1, keepdims=True)
    return (
        weights,
        row_max,
        row_sum + xp.exp(-row_max) if quiet else xp.where(row_sum == 0, 1, row_sum),
    )


@Kernel
def attention_fwd(
    backend: Backend, inputs: AttentionInputs, quiet: bool, dtype: DTypeLike
) -> AttentionOutputs:
    """Attend, in at least float32. The query is scaled already.

    `dtype` is that of the op's own inputs, to which a product's factors may be rounded.
    """
    weights, row_max, row_sum = run_formula(
        backend, _exponentials, *inputs.scores(backend), quiet=quiet
    )
    # Dividing the context costs less than dividing the weights.
    y = inputs.by_head(backend, matmul, inputs.dropped(backend, weights), inputs.value)
    return AttentionOutputs(y / row_sum, row_max, row_sum)


def _softcap_rule(
    xp: Namespace, dcapped: XpArray, scores: XpArray, softcap: XpArray
) -> tuple[XpArray, XpArray]:
    tanh = xp.tanh(scores / softcap)
    slope = 1 - tanh * tanh
    return dcapped * slope, xp.sum(dcapped * (tanh - slope * scores / softcap))


def _column_products(backend: Backend, wide: Array, narrow: Array) -> Array:
    """`wide.mT @ narrow`, with only the small arrays transposed."""
    return matmul(backend, narrow.mT, wide).mT


@Kernel
def attention_bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array, dtype: DTypeLike
) -> AttentionGrads:
    """The gradients of `attention_fwd`."""
    adjusting, dy = inputs.scores(backend), dy / saved.row_sum
    weights = run_formula(
        backend,
        lambda xp, row_max, *rest: xp.exp(_adjusted(xp, *rest) - row_max),
        saved.row_max,
        *adjusting,
    )
    used = inputs.grouped(inputs.dropped(backend, weights))
    dvalue = _column_products(backend, used, inputs.grouped(dy))
    dweights = inputs.dropped(backend, inputs.by_head(backend, matmul_nt, dy, inputs.value))
    # The softmax's rule, in which Σ_j dweight_j weight_j equals dy · y. The quiet one has the same.
    dscores = weights * (dweights - (dy * saved.y).sum(-1, keepdims=True))
    dbias = None if inputs.bias is None else unbroadcast(dscores, inputs.bias.shape)
    dsoftcap = None
    if inputs.softcap is not None:
        dscores, dsoftcap = run_formula(backend, _softcap_rule, dscores, *adjusting[:2])
    dquery = inputs.by_head(backend, matmul, dscores, inputs.key)
    dkey = _column_products(backend, inputs.grouped(dscores), inputs.grouped(inputs.query))
    return AttentionGrads(dquery, dkey, dvalue, dbias, dsoftcap)


@shortcut_for(attention_fwd, attention_bwd)
@Kernel
def fused_attention(
    backend: Backend,
    general: Callable[..., Array],
    operands: tuple[Array, Array, Array],
    mask: Array | None,
    scale: float,
    causal: bool,
) -> Array:
    """`general(query, key, value)`, which has no other options. A replacement brings its gradient.

    The mask has four dims. The keys and values that it hides from every query are zeros.
    """
    return general(*operands)
