"""Grouped-query attention: with RoPE, a sliding window, a position bias and a KV cache."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax._utils.checks import integer, require
from burnjax.core import Config
from burnjax.core.config import Fraction
from burnjax.core.param import dtype_of
from burnjax.core.scope import split_key
from burnjax.nn.attention import BaseAttention
from burnjax.nn.checks import check_divides, nan_unless
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.kv_cache import KeyValue, KVCache
from burnjax.nn.linear import LinearConfig
from burnjax.nn.position_bias import RelativePositionBias
from burnjax.nn.rope import Rope, RopeConfig


class Attention(BaseAttention):
    """Attention over `[batch, steps, d_model]`, with the options of BERT, Llama and T5.

    With fewer key and value heads than query heads, it is grouped-query attention (GQA).

    Attributes:
        query: The projection to `n_heads * d_head`.
        key: The projection to `n_heads_kv * d_head`.
        value: Another projection of that shape.
        output: The projection of the concatenated heads.
        dropout: Acts on the attention weights.
        is_causal: Whether the keys after a query are hidden from it.
        window: For sliding-window attention: a query sees the keys less than this far away.
        scale: Multiplies the scores. None is `1 / sqrt(d_head)`.
        rope: Rotates the queries and the keys.
        position_bias: Is added to the scores.

    >>> config = nn.AttentionConfig(8, 4, n_heads_kv=2, is_causal=True, rope=nn.RopeConfig(2))
    >>> layer, x = config.init(key), jnp.ones((1, 3, 8))
    >>> y, cache = layer.decode(x, layer.init_cache(1, 16))
    >>> bool(jnp.allclose(y, layer(x), atol=1e-6)), cache.position.tolist()
    (True, [3])
    """

    is_causal: bool = False
    window: int | None = None
    scale: float | None = None
    rope: Rope | None = None
    position_bias: RelativePositionBias | None = None

    def forward(
        self, x: Array, context: Array | None = None, *, mask_pad: Array | None = None
    ) -> Array:
        """Attend, and return the shape of `x`.

        Args:
            x: `[batch, steps, d_model]`.
            context: `[batch, keys, d_model]`, for cross-attention. By default, `x`.
            mask_pad: `[batch, keys]`, true at the padding of the keys.
        """
        if context is None:
            x = context = self._with_finite_padding("query", x, mask_pad)
        return self._attend_to(x, self._memory(context, mask_pad))

    def _memory(self, context: Array, mask_pad: Array | None) -> KeyValue:
        """Project what is attended to, which a decoder does once for all its steps."""
        kv = self._project_kv(context, context, mask_pad)
        return kv if self.rope is None else kv._replace(key=self.rope(kv.key))

    def _attend_to(self, x: Array, kv: KeyValue) -> Array:
        queries = self._heads("query", x)
        queries = queries if self.rope is None else self.rope(queries)
        steps, keys = queries.shape[2], kv.key.shape[2]
        at, mask = jnp.arange(keys - steps, keys)[None], self._combined_mask(queries, kv, None)
        if self.window is not None and not (isinstance(keys, int) and keys <= self.window):
            far = abs(at[:, None, :, None] - jnp.arange(keys)[None, None, None]) >= self.window
            mask = far if mask is None else mask | far
        bias = self._bias(at, keys)
        return self._attend_heads(queries, kv, mask, self.is_causal, bias=bias, scale=self.scale)

    def _bias(self, at: Array, keys: int) -> Array | None:
        return None if self.position_bias is None else self.position_bias(at, jnp.arange(keys))

    def init_cache(self, batch: int, length: int) -> KVCache:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` steps."""
        batch = integer("init_cache", "batch", batch, 1)
        length = integer("init_cache", "length", length, 1)
        shape = (batch, self.key.d_output // self._d_head, length, self._d_head)
        key, value = (jnp.zeros(shape, dtype_of(x.weight)) for x in (self.key, self.value))
        return KVCache(key, value, jnp.zeros(batch, jnp.int32))

    def decode(
        self, x: Array, cache: KVCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KVCache]:
        """Run causal self-attention on new steps, which follow those in the KV cache.

        Going past the cache's length raises, or gives NaN under jit.

        Args:
            x: `[batch, steps, d_model]`, with one step or several.
            cache: From `init_cache`, or from the last `decode`.
            mask_pad: `[batch, steps]`, true at padding, which takes no position and no room.

        Returns:
            The output in the shape of `x`, and the cache with these steps added.
        """
        queries, new = self._heads("query", x), self._project_kv(x, x, mask_pad)
        (batch, _, steps, _), length = queries.shape, cache.key.shape[2]
        if not self.is_causal or cache.key.shape[0] != batch:
            raise ValueError(
                f"decode got input of shape {x.shape} and a cache of {cache.key.shape[0]} rows, "
                f"with is_causal={self.is_causal}, but expected as many rows in a causal layer."
            )
        is_real = jnp.ones((batch, steps), bool) if new.mask_pad is None else ~new.mask_pad
        counts = cache.position[:, None] + is_real.cumsum(1, jnp.int32)
        at, end = counts - 1, counts[:, -1]
        advice = f"at most the cache's length, {length}. Make a longer one with init_cache"
        require("decode", "a row's count of steps", end, end <= length, advice)
        if self.rope is not None:
            queries = self.rope(queries, at[:, None])
            new = new._replace(key=self.rope(new.key, at[:, None]))

        def written(old: Array, new: Array) -> Array:
            places = old.at[jnp.arange(batch)[:, None], :, jnp.where(is_real, at, length)]
            return places.set(new.swapaxes(1, 2).astype(old.dtype), mode="drop")

        kv = KeyValue(written(cache.key, new.key), written(cache.value, new.value), None)
        behind = at[:, None, :, None] - jnp.arange(length)[None, None, None]
        hidden = (behind < 0) | (behind >= (self.window or length))
        bias = self._bias(at, length)
        y = self._attend_heads(queries, kv, hidden, bias=bias, scale=self.scale, is_cached=True)
        return nan_unless((end <= length)[:, None, None], y), KVCache(kv.key, kv.value, end)


class AttentionConfig(Config):
    """Builds an `Attention`. Its weights have the `"col"` layout, which decodes fastest.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        n_heads: The number of query heads.
        n_heads_kv: The number of key and value heads. It must divide `n_heads`, its default.
        d_head: The size of each head. By default, `d_model / n_heads`.
        is_causal: Whether the keys after a query are hidden from it.
        window: For sliding-window attention: a query sees the keys less than this far away.
        scale: Multiplies the scores. By default, `1 / sqrt(d_head)`.
        rope: Rotary position embedding for the queries and the keys.
        dropout: The probability of dropping an attention weight in training.
        qkv_bias: Whether the query, key and value projections have a bias.
        output_bias: Whether the output projection has one.
        initializer: How the four projections are drawn.
    """

    d_model: PositiveInt
    n_heads: PositiveInt
    n_heads_kv: PositiveInt | None = None
    d_head: PositiveInt | None = None
    is_causal: bool = False
    window: PositiveInt | None = None
    scale: PositiveFloat | None = None
    rope: RopeConfig | None = None
    dropout: Fraction = 0.0
    qkv_bias: bool = True
    output_bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_head is None:
            check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        check_divides("n_heads_kv", self.n_heads_kv or 1, "n_heads", self.n_heads)
        if self.rope is not None and self.rope.d_head != self._d_head:
            raise ValueError(f"rope.d_head is {self.rope.d_head}, but a head has {self._d_head}.")
        return self

    @property
    def _d_head(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    def init(self, key: Array, position_bias: RelativePositionBias | None = None) -> Attention:
        """Return the layer, with weights drawn from `key`. Layers may share a `position_bias`."""
        inner, shared = (self._d_head * x for x in (self.n_heads, self.n_heads_kv or self.n_heads))
        projections = [(self.d_model, size, self.qkv_bias) for size in (inner, shared, shared)]
        query, keys, value, output = (
            LinearConfig(
                d_input, d_output, bias=bias, initializer=self.initializer, layout="col"
            ).init(key)
            for (d_input, d_output, bias), key in zip(
                [*projections, (inner, self.d_model, self.output_bias)],
                split_key(key, 4),
                strict=True,
            )
        )
        return Attention(
            query,
            keys,
            value,
            output,
            Dropout(self.dropout),
            self.n_heads,
            quiet_softmax=False,
            is_causal=self.is_causal,
            window=self.window,
            scale=self.scale,
            rope=self.rope.init() if self.rope else None,
            position_bias=position_bias,
        )
