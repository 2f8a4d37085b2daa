"""Scaled dot-product attention."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from burnjax.core.backends import Backend
from burnjax.core.scope import check_key
from burnjax.ops.activation import softmax_rule
from burnjax.ops.arguments import FLOATS, Shape, check_rank, floats, operand, scalar
from burnjax.ops.arithmetic import mul_scalar
from burnjax.ops.arrays import Arrays
from burnjax.ops.creation import cast
from burnjax.ops.elementwise import unbroadcast
from burnjax.ops.noise import drop
from burnjax.ops.primitive import Primitive, evaluate
from burnjax.ops.products import matrix_product
from burnjax.ops.reduction import widened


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
    scaled = mul_scalar(widened(queries), scale)
    if mask is not None:
        mask = _fitting("mask", operand(op, mask, ("bool",), "mask"), scores_shape)
    if attn_bias is not None:
        attn_bias = cast(operand(op, attn_bias, FLOATS, "attn_bias"), scaled.dtype)
        attn_bias = _fitting("attn_bias", attn_bias, scores_shape)
    if softcap is not None:
        softcap = jnp.asarray(scalar(op, "softcap", softcap, low=math.ulp(0)), scaled.dtype)
    prob = scalar(op, "dropout", dropout, 0, 1)
    if isinstance(prob, float) and prob == 0:
        dropout_key = None
    else:
        check_key(dropout_key, "attention with dropout")
    inputs = _Inputs(
        scaled,
        widened(keys),
        widened(values),
        attn_bias,
        softcap,
        mask,
        dropout_key,
        jnp.asarray(prob),
    )
    return cast(
        _attention(*inputs, causal=bool(is_causal), quiet=bool(quiet_softmax)), queries.dtype
    )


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
    return array


class _Inputs(NamedTuple):
    """These are also the residuals: the backward pass computes the weights again."""

    query: Array
    key: Array
    value: Array
    bias: Array | None
    softcap: Array | None
    mask: Array | None
    dropout_key: Array | None
    prob: Array

    def grouped(self, x: Array) -> Array:
        """Join the heads that share a key head into one long sequence of queries."""
        batch, heads, length, width = x.shape
        return x.reshape(batch, self.key.shape[1], heads // self.key.shape[1] * length, width)

    def by_head(self, backend: Backend, x: Array, shared: Array) -> Array:
        """Multiply each head's matrix by that of its key head."""
        product = matrix_product(backend, self.grouped(x), shared)
        return product.reshape(*x.shape[:3], shared.shape[3])

    def dropped(self, backend: Backend, x: Array) -> Array:
        return x if self.dropout_key is None else drop(backend, x, self.dropout_key, self.prob)

    def weights(self, backend: Backend, causal: bool, quiet: bool) -> tuple[Array, Array]:
        """Return the raw scores and the weights."""
        scores, hidden = self.by_head(backend, self.query, self.key.mT), self.mask
        if causal:
            queries, keys = scores.shape[2:]
            future = ~jnp.tri(queries, keys, keys - queries, dtype=bool)
            hidden = future if hidden is None else hidden | future
        if scores.size == 0:
            return scores, scores
        return scores, evaluate(
            backend, _weights, scores, self.softcap, hidden, self.bias, quiet=quiet
        )


def _weights(xp: Arrays, scores: Any, softcap: Any, hidden: Any, bias: Any, quiet: bool) -> Any:
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        scores = xp.where(hidden, -math.inf, scores)
    top = xp.stop_gradient(xp.max(scores, axis=-1, keepdims=True))
    top = xp.where(top < 0 if quiet else top == -math.inf, 0, top)
    weights = xp.exp(scores - top)
    total = xp.sum(weights, axis=-1, keepdims=True)
    return weights / (total + xp.exp(-top) if quiet else xp.where(total == 0, 1, total))


def _attention_forward(
    backend: Backend, *arrays: Any, causal: bool, quiet: bool
) -> tuple[Array, _Inputs]:
    inputs = _Inputs(*arrays)
    _, weights = inputs.weights(backend, causal, quiet)
    return inputs.by_head(backend, inputs.dropped(backend, weights), inputs.value), inputs


def _softcap_rule(xp: Arrays, dcapped: Any, scores: Any, softcap: Any) -> tuple[Any, Any]:
    squashed = xp.tanh(scores / softcap)
    slope = 1 - squashed * squashed
    return dcapped * slope, xp.sum(dcapped * (squashed - slope * scores / softcap))


def _attention_backward(
    backend: Backend, inputs: _Inputs, dy: Array, causal: bool, quiet: bool
) -> tuple[Array | None, ...]:
    scores, weights = inputs.weights(backend, causal, quiet)
    used = inputs.grouped(inputs.dropped(backend, weights))
    dvalue = matrix_product(backend, used.mT, inputs.grouped(dy))
    dweights = inputs.dropped(backend, inputs.by_head(backend, dy, inputs.value.mT))
    # The quiet softmax has the same rule, and a hidden key's weight of 0 zeroes its gradient.
    dscores = evaluate(backend, softmax_rule, dweights, weights, dim=-1)
    dbias = None if inputs.bias is None else unbroadcast(dscores, inputs.bias.shape)
    dsoftcap = None
    if inputs.softcap is not None:
        dscores, dsoftcap = evaluate(backend, _softcap_rule, dscores, scores, inputs.softcap)
    dquery = inputs.by_head(backend, dscores, inputs.key)
    dkey = matrix_product(backend, inputs.grouped(dscores).mT, inputs.grouped(inputs.query))
    return dquery, dkey, dvalue, dbias, dsoftcap, None, None, None


_attention = Primitive("attention", _attention_forward, _attention_backward)
