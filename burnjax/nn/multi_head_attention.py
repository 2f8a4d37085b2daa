"""Multi-head attention and cross-attention: Burn's layers, in which true in a mask hides a key."""

import math
from typing import Self

from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Config
from burnjax.core.config import Fraction
from burnjax.core.dtypes import describe, largest_float
from burnjax.core.scope import split_key
from burnjax.nn.attention import BaseAttention, DecodingAttention
from burnjax.nn.checks import check_divides
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer, KaimingUniform
from burnjax.nn.kv_cache import KeyValue
from burnjax.nn.linear import LinearConfig
from burnjax.ops._internal import key_ranges


class MultiHeadAttention(DecodingAttention):
    """Multi-head attention over `[batch, steps, d_model]`.

    Each head computes `softmax(q @ k.T / sqrt(d_head)) @ v` on its own slice of the projected
    features, where `d_head` is `d_model / n_heads`. It is PyTorch's `MultiheadAttention` with
    `batch_first=True`, but returns the output alone. A query whose keys are all masked attends to
    nothing, and gives no NaN.

    Attributes:
        query: The projection of the queries, from `d_model` to `d_model`.
        key: The projection of the keys.
        value: The projection of the values.
        output: The projection of the concatenated heads.
        dropout: Acts on the attention weights.

    >>> layer = nn.MultiHeadAttentionConfig(4, 2).init(key).valid()
    >>> layer(jnp.ones((1, 3, 4)), is_causal=True).shape
    (1, 3, 4)
    """

    def forward(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        is_causal: bool = False,
        segment_ids: Array | None = None,
    ) -> Array:
        """Attend, and return `[batch, queries, d_model]`.

        Args:
            query: `[batch, queries, d_model]`.
            key: `[batch, keys, d_model]`. By default `query`, which is self-attention. Give it by
                position to `apply`, whose own `key` is the random one.
            value: `[batch, keys, d_model]`. By default, `key`.
            mask_pad: `[batch, keys]`, true at padding. PyTorch's `key_padding_mask`.
            mask_attn: `[batch, queries, keys]` or `[queries, keys]`, true where a query may not see
                a key. PyTorch's `attn_mask`.
            is_causal: Whether to hide the keys that come after each query.
            segment_ids: `[batch, queries]`, for self-attention over packed documents. A step sees
                only the run of equal ids that it lies in.
        """
        return self._attend(
            query, key, value, mask_pad, mask_attn, segment_ids, is_causal=is_causal
        )

    def attention_weights(
        self,
        query: Array,
        key: Array | None = None,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        """Return the `[batch, heads, queries, keys]` weights of `forward`, before dropout."""
        key = query if key is None else key
        queries, kv = self._heads("query", query), self._project_kv(key, key, mask_pad)
        scores = ops.matmul(queries, ops.transpose(kv.key)) / math.sqrt(queries.shape[3])
        rows, columns = scores.shape[2:]
        if (mask := self._combined_mask(queries, kv, mask_attn)) is not None:
            scores = ops.mask_fill(scores, mask, -math.inf)
        if band := key_ranges.band(rows, columns, is_causal, None):
            scores = ops.mask_fill(scores, key_ranges.is_outside(band, columns), -math.inf)
        # One more key takes the quiet softmax's share, or all the weight of a fully masked row.
        sink = 0 if self.quiet_softmax else -largest_float(scores.dtype)
        return ops.softmax(ops.pad(scores, [(0, 1)], value=sink), 3)[..., :-1]


class MultiHeadAttentionConfig(Config):
    """Builds a `MultiHeadAttention`.

    Attributes:
        d_model: The size of the inputs' and the output's last dim. PyTorch's `embed_dim`.
        n_heads: The number of heads. It must divide `d_model`.
        dropout: The probability of dropping an attention weight in training.
        quiet_softmax: Whether to add 1 to the softmax's denominator, so that a query can attend to
            nothing.
        initializer: How the four projections are drawn.
        query_bias: Whether the query projection has a bias.
        key_bias: Whether the key projection has a bias.
        value_bias: Whether the value projection has a bias.
        output_bias: Whether the output projection has a bias.
    """

    d_model: PositiveInt
    n_heads: PositiveInt
    dropout: Fraction = 0.1
    quiet_softmax: bool = False
    initializer: Initializer = DEFAULT_INITIALIZER
    query_bias: bool = True
    key_bias: bool = True
    value_bias: bool = True
    output_bias: bool = True

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        return self

    def init(self, key: Array) -> MultiHeadAttention:
        """Return the layer, with weights drawn from `key`."""
        square = LinearConfig(self.d_model, self.d_model, initializer=self.initializer)
        biases = (self.query_bias, self.key_bias, self.value_bias, self.output_bias)
        query, keys, value, output = (
            square.replace(bias=bias).init(key)
            for bias, key in zip(biases, split_key(key, 4), strict=True)
        )
        return MultiHeadAttention(
            query, keys, value, output, Dropout(self.dropout), self.n_heads, self.quiet_softmax
        )


class CrossAttention(BaseAttention):
    """Attention from one sequence to another, whose width may differ.

    The formula is that of `MultiHeadAttention`. With fewer key and value heads than query heads, it
    is grouped-query attention (GQA), and with one, multi-query attention (MQA).

    Attributes:
        query: The projection from `d_model` to `n_heads * d_head`.
        key: The projection from `d_context` to `n_heads_kv * d_head`.
        value: Another projection of that shape.
        output: The projection from `n_heads * d_head` to `d_model`.
        dropout: Acts on the attention weights.
    """

    def forward(self, query: Array, context: Array, *, mask_pad: Array | None = None) -> Array:
        """Attend, and return `[batch, queries, d_model]`.

        Args:
            query: `[batch, queries, d_model]`.
            context: `[batch, keys, d_context]`, which gives the keys and the values.
            mask_pad: `[batch, keys]`, true at the context's padding.
        """
        return self._attend(query, context, None, mask_pad)

    def init_cache(self, context: Array, *, mask_pad: Array | None = None) -> KeyValue:
        """Return a KV cache for `forward_cache`: the context's keys and values, and its mask."""
        return self._memory(context, mask_pad)

    def forward_cache(self, query: Array, cache: KeyValue) -> Array:
        """Return what `forward` gives for the context in `cache`, without projecting it again."""
        if not isinstance(cache, KeyValue):
            raise TypeError(
                f"forward_cache got a cache of {describe(cache):.60}, but expected the result of "
                "init_cache(context)."
            )
        return self._attend_to_memory(query, cache)


class CrossAttentionConfig(Config):
    """Builds a `CrossAttention`.

    Attributes:
        d_model: The size of the query's and the output's last dim.
        d_context: The size of the context's last dim.
        n_heads: The number of query heads.
        n_heads_kv: The number of key and value heads. It must divide `n_heads`.
        d_head: The size of each head.
        dropout: The probability of dropping an attention weight in training.
        quiet_softmax: Whether to add 1 to the softmax's denominator, so that a query can attend to
            nothing.
    """

    d_model: PositiveInt
    d_context: PositiveInt
    n_heads: PositiveInt
    n_heads_kv: PositiveInt
    d_head: PositiveInt
    dropout: Fraction = 0.1
    quiet_softmax: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_divides("n_heads_kv", self.n_heads_kv, "n_heads", self.n_heads)
        return self

    def init(self, key: Array) -> CrossAttention:
        """Return the layer, with weights drawn from `key`."""
        inner, initializer = self.n_heads * self.d_head, KaimingUniform(self.d_head**-0.5)
        shared = (self.d_context, self.n_heads_kv * self.d_head)
        shapes = [(self.d_model, inner), shared, shared, (inner, self.d_model)]
        query, keys, value, output = (
            LinearConfig(*shape, initializer=initializer).init(key)
            for shape, key in zip(shapes, split_key(key, 4), strict=True)
        )
        return CrossAttention(
            query, keys, value, output, Dropout(self.dropout), self.n_heads, self.quiet_softmax
        )
