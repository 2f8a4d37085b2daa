"""Attention, and its backward pass, which makes the weights again instead of keeping them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import Array

from burnjax.core.backend_registry import Backend
from burnjax.core.dtypes import upcast
from burnjax.ops.base.dropout_mask import drop_by_row
from burnjax.ops.base.kernels.general import matmul, matmul_nt, run_formula
from burnjax.ops.base.kernels.kernel import Kernel
from burnjax.ops.base.namespace import Namespace, XpArray
from burnjax.ops.base.shapes import unbroadcast


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """What is known at compile time.

    The ranges of keys already hold `is_causal` and `window`, so a kernel may ignore both. They
    serve those that must decide early what to skip.
    """

    scale: float
    quiet: bool = False
    is_causal: bool = False
    window: int | None = None
    has_own_ranges: bool = False  # Whether the ranges hide more than those two and the mask do.


class AttentionInputs(NamedTuple):
    """All arrays but the scalars have four dims, so a backend can cut them into blocks.

    A query sees the keys whose `column` is from its `start` up to its `end`, less those in `mask`.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None  # In at least float32, as is the cap.
    softcap: Array | None
    mask: Array | None
    start: Array | None  # Broadcasts to [batch, 1, queries, 1], as `end` does. None is all keys.
    end: Array | None
    dropout_key: Array | None
    prob: Array
    row: Array | None  # For each query, a number that decides its dropout.
    column: Array  # The number of each key.
    options: AttentionOptions

    @property
    def hidden(self) -> Array | None:
        """The ranges and the mask, as one dense mask."""
        if self.start is None or self.end is None:
            return self.mask
        outside = (self.column < self.start) | (self.column >= self.end)
        return outside if self.mask is None else self.mask | outside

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
        return drop_by_row(backend, x, self.dropout_key, self.prob, self.row, self.column)

    def scores(self, backend: Backend) -> tuple[Array | None, ...]:
        """Return the arguments of `_adjusted`."""
        scores = self.by_head(backend, matmul_nt, self.query, self.key)
        return scores, self.softcap, self.hidden, self.bias


class AttentionOutputs(NamedTuple):
    """The backward pass makes the weights again from these, as `exp(score - row_max) / row_sum`.

    `y` has the inputs' dtype, and the other two at least float32.
    """

    y: Array
    row_max: Array
    row_sum: Array


class AttentionGrads(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    softcap: Array | None


_Pass = TypeVar("_Pass", bound=Callable[..., AttentionOutputs | AttentionGrads])


def in_float32(run: _Pass) -> _Pass:
    """Make a kernel of a pass that takes at least float32, and a query that is scaled already."""

    @functools.wraps(run)
    def kernel(
        backend: Backend, inputs: AttentionInputs, *rest: Any
    ) -> AttentionOutputs | AttentionGrads:
        def scaled(x: Array) -> Array:
            return x if inputs.options.scale == 1 else x * inputs.options.scale

        dtype, (query, key, value) = inputs.query.dtype, map(upcast, inputs[:3])
        options = dataclasses.replace(inputs.options, scale=1.0)
        wide = inputs._replace(query=scaled(query), key=key, value=value, options=options)
        results = run(backend, wide, *jax.tree.map(upcast, rest))
        if isinstance(results, AttentionOutputs):
            return results._replace(y=results.y.astype(dtype))
        grads = scaled(results.query), results.key, results.value
        query, key, value = (x.astype(dtype) for x in grads)
        return results._replace(query=query, key=key, value=value)

    return cast(_Pass, kernel)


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
@in_float32
def attention_fwd(backend: Backend, inputs: AttentionInputs) -> AttentionOutputs:
    """Attend. Sums take at least float32, but a product's factors may keep the inputs' dtype."""
    weights, row_max, row_sum = run_formula(
        backend, _exponentials, *inputs.scores(backend), quiet=inputs.options.quiet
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
@in_float32
def attention_bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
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
