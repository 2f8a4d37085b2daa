"""Scaled dot-product attention."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import FLOATS, Shape, check_rank, floats, operand, scalar
from burnjax.core.backend_registry import Backend, current_backend, kernels_of
from burnjax.core.scope import check_key
from burnjax.ops.base.elementwise import unbroadcast
from burnjax.ops.base.namespace import Namespace
from burnjax.ops.base.primitive import Kernel, Primitive, run_formula
from burnjax.ops.nn.dropout import drop_by_row
from burnjax.ops.tensor.arithmetic import mul_scalar
from burnjax.ops.tensor.creation import cast
from burnjax.ops.tensor.matmul import matmul_nt, matrix_product
from burnjax.ops.tensor.reduction import upcast_op
from burnjax.ops.tensor.shape import with_shape


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    attn_bias: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    is_causal: bool = False,
    quiet_softmax: bool = False,
    dropout: ArrayLike = 0.0,
    dropout_key: Array | None = None,
) -> Array:
    """Attend over `[batch, heads, seq, dim]`. Key and value may have a divisor of the heads.

    The scores are scaled (by `1 / sqrt(dim)` unless told), capped by `softcap * tanh(s / softcap)`,
    masked, and shifted by `attn_bias`. Dropout follows the softmax, to whose divisor
    `quiet_softmax` adds 1.

    A true `mask` entry hides a key. `mask` and `attn_bias` broadcast to `[batch, heads, seq_q,
    seq_k]`. With `is_causal`, query `i` sees the keys up to `i + seq_k - seq_q`. A query that sees
    no key gives zeros.
    """
    op = "attention"
    queries, keys, values = floats(op, query=query, key=key, value=value)
    scores_shape = _check_shapes(queries, keys, values)
    scale = 1 / math.sqrt(max(queries.shape[3], 1)) if scale is None else scalar(op, "scale", scale)
    wide = jnp.promote_types(queries.dtype, jnp.float32)
    if mask is not None:
        mask = _fitting("mask", operand(op, mask, ("bool",), "mask"), scores_shape)
    if attn_bias is not None:
        attn_bias = cast(operand(op, attn_bias, FLOATS, "attn_bias"), wide)
        attn_bias = _fitting("attn_bias", attn_bias, scores_shape)
    if softcap is not None:
        softcap = jnp.asarray(scalar(op, "softcap", softcap, low=math.ulp(0)), wide)
    prob = scalar(op, "dropout", dropout, 0, 1)
    if isinstance(prob, float) and prob == 0:
        dropout_key = None
    else:
        check_key(dropout_key, "attention with dropout")
    extras = attn_bias, softcap, mask, dropout_key

    def general(query: Array, key: Array, value: Array) -> Array:
        operands = mul_scalar(upcast_op(query), scale), upcast_op(key), upcast_op(value)
        options = {"causal": bool(is_causal), "quiet": bool(quiet_softmax)}
        return cast(_attention(*operands, *extras, jnp.asarray(prob), **options), query.dtype)

    if quiet_softmax or not isinstance(scale, float) or any(each is not None for each in extras):
        return general(queries, keys, values)
    kernels = kernels_of(current_backend())
    return fused_attention(kernels, general, (queries, keys, values), scale, is_causal)


@Kernel
def fused_attention(
    backend: Backend,
    general: Callable[..., Array],
    operands: tuple[Array, Array, Array],
    scale: float,
    causal: bool,
) -> Array:
    """Attention with no further option. A replacement brings its own gradient."""
    return general(*operands)


def _check_shapes(query: Array, key: Array, value: Array) -> Shape:
    for name, array in (("query", query), ("key", key), ("value", value)):
        check_rank("attention", name, array, "batch", "heads", "seq", "dim")
    batch, heads, length, width = query.shape
    if (
        (key.shape[0], key.shape[3]) != (batch, width)
        or key.shape[:3] != value.shape[:3]
        or key.shape[1] == 0
        or heads % key.shape[1]
    ):
        raise ValueError(
            f"attention got query {query.shape}, key {key.shape} and value {value.shape}, but "
            f"expected key ({batch}, h, seq_k, {width}) and value ({batch}, h, seq_k, dim), "
            f"where h divides the query's {heads} heads."
        )
    return batch, heads, length, key.shape[2]


def _fitting(name: str, array: Array, shape: Shape) -> Array:
    trailing = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > 4 or any(size not in (1, full) for size, full in trailing):
        raise ValueError(
            f"attention got {name} of shape {array.shape}, but expected one that broadcasts to "
            f"(batch, heads, seq_q, seq_k), which is {shape}."
        )
    return with_shape(array, *[1] * (4 - array.ndim), *array.shape)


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


def _adjusted(xp: Namespace, scores: Any, softcap: Any, hidden: Any, bias: Any) -> Any:
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    return scores if hidden is None else xp.where(hidden, -math.inf, scores)


def _exponentials(xp: Namespace, *adjusting: Any, quiet: bool) -> tuple[Any, Any, Any]:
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
def attention_fwd(backend: Backend, inputs: AttentionInputs, quiet: bool) -> AttentionOutputs:
    weights, row_max, row_sum = run_formula(
        backend, _exponentials, *inputs.scores(backend), quiet=quiet
    )
    # Dividing the context costs less than dividing the weights.
    y = inputs.by_head(backend, matrix_product, inputs.dropped(backend, weights), inputs.value)
    return AttentionOutputs(y / row_sum, row_max, row_sum)


def _softcap_rule(xp: Namespace, dcapped: Any, scores: Any, softcap: Any) -> tuple[Any, Any]:
    tanh = xp.tanh(scores / softcap)
    slope = 1 - tanh * tanh
    return dcapped * slope, xp.sum(dcapped * (tanh - slope * scores / softcap))


def _column_products(backend: Backend, wide: Array, narrow: Array) -> Array:
    """`wide.mT @ narrow`, with only the small arrays transposed."""
    return matrix_product(backend, narrow.mT, wide).mT


@Kernel
def attention_bwd(
    backend: Backend, inputs: AttentionInputs, saved: AttentionOutputs, dy: Array
) -> AttentionGrads:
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
    dquery = inputs.by_head(backend, matrix_product, dscores, inputs.key)
    dkey = _column_products(backend, inputs.grouped(dscores), inputs.grouped(inputs.query))
    return AttentionGrads(dquery, dkey, dvalue, dbias, dsoftcap)


def _attention_forward(
    backend: Backend, *arrays: Any, causal: bool, quiet: bool
) -> tuple[Array, tuple[AttentionInputs, AttentionOutputs]]:
    inputs = AttentionInputs._make([*arrays, None, None])
    rows, keys = inputs.query.shape[:3], inputs.key.shape[2]
    if causal:
        inputs = inputs._replace(
            last_key=jnp.arange(keys - rows[2], keys).reshape(1, 1, rows[2], 1)
        )
    if inputs.dropout_key is not None:
        inputs = inputs._replace(row=lax.iota(jnp.uint32, math.prod(rows)).reshape(*rows, 1))
    attended = attention_fwd(backend, inputs, quiet)
    return attended.y, (inputs, attended)


def _attention_backward(
    backend: Backend,
    saved: tuple[AttentionInputs, AttentionOutputs],
    dy: Array,
    causal: bool,
    quiet: bool,
) -> tuple[Array | None, ...]:
    return *attention_bwd(backend, *saved, dy), None, None, None


_attention = Primitive("attention", _attention_forward, _attention_backward)
