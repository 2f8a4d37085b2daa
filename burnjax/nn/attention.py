"""Attention. Inputs are `[batch, steps, width]`, and true in a mask hides a key."""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from pydantic import PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import integer, operand
from burnjax.core import Config, Module, next_key
from burnjax.core.config import Fraction
from burnjax.core.dtypes import describe, largest_float
from burnjax.core.param import dtype_of
from burnjax.core.scope import split_key
from burnjax.nn.checks import check_divides, check_room, nan_unless, sequences
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer, KaimingUniform
from burnjax.nn.kv_cache import KeyValue, KeyValueCache
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.ops._internal import cached_attention, one_op


def _finite_padding(x: Array, is_padding: Array) -> Array:
    return ops.mask_fill(x, is_padding[..., None] & ~jnp.isfinite(x), 0)


class BaseAttention(Module):
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    dropout: Dropout
    n_heads: int
    quiet_softmax: bool

    @property
    def _d_head(self) -> int:
        return self.output.d_input // self.n_heads

    def _heads(self, name: str, x: Array) -> Array:
        """Project `x` by the layer of that name, to `[batch, heads, steps, d_head]`."""
        layer, d_head = getattr(self, name), self._d_head
        y = layer(sequences(type(self).__name__, name, x, layer.d_input))
        return ops.swap_dims(y.reshape(*y.shape[:2], y.shape[2] // d_head, d_head), 1, 2)

    def _project_kv(self, key: Array, value: Array, mask_pad: Array | None) -> KeyValue:
        keys = self._heads("key", self._with_finite_padding("key", key, mask_pad))
        values = self._heads("value", self._with_finite_padding("value", value, mask_pad))
        return KeyValue(keys, values, None if mask_pad is None else jnp.asarray(mask_pad))

    def _with_finite_padding(self, name: str, x: Array, mask_pad: Array | None) -> Array:
        """Zero any NaN or infinity in the padding, which would reach the weights' gradients."""
        if mask_pad is None:
            return x
        x = sequences(type(self).__name__, name, x, getattr(self, name).d_input)
        is_padding = self._mask("mask_pad", mask_pad, x.shape[:2])
        return one_op("finite_padding", _finite_padding, x, is_padding)

    def _mask(self, name: str, mask: Array, *shapes: tuple[int, ...]) -> Array:
        layer = type(self).__name__
        mask = operand(layer, mask, name=name)
        if mask.dtype != bool or mask.shape not in shapes:
            expected = " or ".join(f"bool{list(shape)}" for shape in shapes)
            raise ValueError(
                f"{layer} got {name} of {describe(mask)}, but expected {expected}, in which true "
                "hides a key. If yours marks what to keep, pass `mask == 0`."
            )
        return mask

    def _combined_mask(self, queries: Array, kv: KeyValue, mask_attn: Array | None) -> Array | None:
        """Join the masks into one that broadcasts to `[batch, heads, queries, keys]`."""
        padded = None if kv.mask_pad is None else kv.mask_pad[:, None, None]
        if mask_attn is None:
            return padded
        pairs = (queries.shape[2], kv.key.shape[2])
        mask = self._mask("mask_attn", mask_attn, (queries.shape[0], *pairs), pairs, (1, *pairs))
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
        return mask if padded is None else mask | padded

    def _attend(
        self,
        query: Array,
        kv: KeyValue,
        mask_attn: Array | None = None,
        is_causal: bool = False,
        is_cached: bool = False,
    ) -> Array:
        queries = self._heads("query", query)
        mask = self._combined_mask(queries, kv, mask_attn)
        return self._attend_heads(queries, kv, mask, is_causal, is_cached=is_cached)

    def _attend_heads(
        self,
        queries: Array,
        kv: KeyValue,
        mask: Array | None,
        is_causal: bool = False,
        *,
        bias: Array | None = None,
        scale: float | None = None,
        is_cached: bool = False,
    ) -> Array:
        drops = self.dropout.is_active
        if is_cached and mask is not None and not (drops or self.quiet_softmax):
            context = cached_attention(queries, kv.key, kv.value, mask, bias, scale)
        else:
            context = ops.attention(
                queries,
                kv.key,
                kv.value,
                mask,
                bias,
                scale=scale,
                is_causal=is_causal,
                quiet_softmax=self.quiet_softmax,
                dropout=self.dropout.prob if drops else 0.0,
                dropout_key=next_key() if drops else None,
            )
        return self.output(ops.flatten(ops.swap_dims(context, 1, 2), 2))


class MultiHeadAttention(BaseAttention):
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
        """
        if key is None or key is query:
            key, query = query, self._with_finite_padding("query", query, mask_pad)
        kv = self._project_kv(key, key if value is None else value, mask_pad)
        return self._attend(query, kv, mask_attn, is_causal)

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
        if is_causal:
            scores = ops.mask_fill(scores, ~jnp.tri(rows, columns, columns - rows, bool), -math.inf)
        # One more key takes the quiet softmax's share, or all the weight of a fully masked row.
        sink = 0 if self.quiet_softmax else -largest_float(scores.dtype)
        return ops.softmax(ops.pad(scores, [(0, 1)], value=sink), 3)[..., :-1]

    def init_cache(self, batch: int, length: int) -> KeyValueCache:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` steps."""
        batch, length = (
            integer("init_cache", "batch", batch, 1),
            integer("init_cache", "length", length, 1),
        )
        shape = (batch, self.n_heads, length, self._d_head)
        keys, values = (jnp.zeros(shape, dtype_of(each.weight)) for each in (self.key, self.value))
        return KeyValueCache(KeyValue(keys, values, jnp.zeros((batch, length), bool)), jnp.int32(0))

    def decode(
        self, x: Array, cache: KeyValueCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KeyValueCache]:
        """Run causal self-attention on new steps, which follow those in the KV cache.

        Going past the cache's length raises, or gives NaN under jit.

        Args:
            x: `[batch, steps, d_model]`, with one step or several.
            cache: From `init_cache`, or from the last `decode`.
            mask_pad: `[batch, steps]`, true at the padding among these steps. The cache keeps it.

        Returns:
            The output in the shape of `x`, and the cache with these steps added.
        """
        new, (old, position) = self._project_kv(x, x, mask_pad), cache
        batch, _, steps, _ = new.key.shape
        length, advice = old.key.shape[2], "Make a longer cache with init_cache."
        if old.key.shape[0] != batch or steps > length:
            raise ValueError(
                f"decode got input of shape {x.shape}, but its cache is for {old.key.shape[0]} "
                f"rows of {length} steps. Make another with init_cache(batch, length)."
            )
        fits = check_room("decode", position, steps, length, advice)

        def written(old: Array | None, new: Array | None, axis: int) -> Array:
            assert old is not None
            new = jnp.zeros((batch, steps), bool) if new is None else new
            return lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), position, axis)

        kv = KeyValue(*map(written, old, new, (2, 2, 1)))
        later = jnp.arange(length)[None] > position + jnp.arange(steps)[:, None]
        context = nan_unless(fits, self._attend(x, kv, later, is_cached=True))
        return context, KeyValueCache(kv, position + steps)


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
        return self._attend(query, self.init_cache(context, mask_pad=mask_pad))

    def init_cache(self, context: Array, *, mask_pad: Array | None = None) -> KeyValue:
        """Return a KV cache for `forward_cache`: the context's keys and values, and its mask."""
        return self._project_kv(context, context, mask_pad)

    def forward_cache(self, query: Array, cache: KeyValue) -> Array:
        """Return what `forward` gives for the context in `cache`, without projecting it again."""
        if not isinstance(cache, KeyValue):
            raise TypeError(
                f"forward_cache got a cache of {describe(cache):.60}, but expected the result of "
                "init_cache(context)."
            )
        return self._attend(query, cache, is_cached=True)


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
