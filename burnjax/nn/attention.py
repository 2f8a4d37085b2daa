"""Attention: with grouped keys, RoPE, a sliding window, QK norm, a soft cap and a KV cache."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import integer, operand, require
from burnjax.core import Config, Module, next_key
from burnjax.core.config import Fraction
from burnjax.core.dtypes import describe
from burnjax.core.param import dtype_of
from burnjax.core.scope import split_key
from burnjax.nn import position_ids
from burnjax.nn.checks import check_divides, nan_unless, sequences
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.kv_cache import KeyValue, KVCache, check_cached_rows
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.normalization import RmsNormConfig
from burnjax.nn.position_ids import Positions
from burnjax.nn.positional import RelativePositionBias
from burnjax.nn.rope import Rope, RopeConfig
from burnjax.ops._internal import attention_in_ranges, key_ranges, one_op


def _finite_padding(x: Array, is_padding: Array) -> Array:
    return ops.mask_fill(x, is_padding[..., None] & ~jnp.isfinite(x), 0)


def checked_mask(layer: str, name: str, mask: Array, *shapes: tuple[int, ...]) -> Array:
    mask = operand(layer, mask, name=name)
    if mask.dtype != bool or mask.shape not in shapes:
        expected = " or ".join(f"bool{list(shape)}" for shape in shapes)
        raise ValueError(
            f"{layer} got {name} of {describe(mask)}, but expected {expected}, in which true "
            "hides a key. If yours marks what to keep, pass `mask == 0`."
        )
    return mask


def with_finite_padding(layer: str, x: Array, mask_pad: Array | None) -> Array:
    """Zero any NaN or infinity in the padding, which would reach the weights' gradients."""
    x = operand(layer, x)
    if mask_pad is None:
        return x
    is_padding = checked_mask(layer, "mask_pad", mask_pad, x.shape[:2])
    return one_op("finite_padding", _finite_padding, x, is_padding)


class BaseAttention(Module):
    """All attention layers' implementation. `Attention` adds its options through hooks."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    dropout: Dropout
    n_heads: int
    quiet_softmax: bool

    tp_plan: ClassVar[Mapping[str, str]] = {
        "query": "colwise",
        "key": "colwise",
        "value": "colwise",
        "output": "rowwise",
    }

    def _positioned(self, name: str, heads: Array, positions: Positions | None) -> Array:
        """Turn queries or keys of `[batch, steps, heads, d_head]` to `[batch, heads, ...]`."""
        return ops.swap_dims(heads, 1, 2)

    def _padded_positions(self, mask_pad: Array | None) -> Positions | None:
        """Return those of rows with padding, unless counting from 0 gives the same scores."""
        return None

    def _score_options(self, at: Array, keys: int) -> dict[str, Any]:
        """Return more arguments of `ops.attention`, for queries at these places among the keys."""
        return {}

    @property
    def _d_head(self) -> int:
        return self.output.d_input // self.n_heads

    def _heads(self, name: str, x: Array, positions: Positions | None = None) -> Array:
        """Project `x` by the layer of that name, to `[batch, heads, steps, d_head]`."""
        layer, d_head = getattr(self, name), self._d_head
        y = layer(sequences(type(self).__name__, name, x, layer.d_input))
        y = y.reshape(*y.shape[:2], y.shape[2] // d_head, d_head)
        return ops.swap_dims(y, 1, 2) if name == "value" else self._positioned(name, y, positions)

    def _queries(self, x: Array, positions: Positions | None = None) -> tuple[Array, Array | None]:
        """Also return the gate of the output, `[batch, steps, heads, d_head]`, if there is one."""
        return self._heads("query", x, positions), None

    def _project_kv(
        self, key: Array, value: Array, mask_pad: Array | None, positions: Positions | None = None
    ) -> KeyValue:
        key = self._with_finite_padding("key", key, mask_pad)
        keys = self._heads("key", key, positions or self._padded_positions(mask_pad))
        values = self._heads("value", self._with_finite_padding("value", value, mask_pad))
        return KeyValue(keys, values, None if mask_pad is None else jnp.asarray(mask_pad))

    def _with_finite_padding(self, name: str, x: Array, mask_pad: Array | None) -> Array:
        x = sequences(type(self).__name__, name, x, getattr(self, name).d_input)
        return with_finite_padding(type(self).__name__, x, mask_pad)

    def _combined_mask(self, queries: Array, kv: KeyValue, mask_attn: Array | None) -> Array | None:
        """Join the masks into one that broadcasts to `[batch, heads, queries, keys]`."""
        padded = None if kv.mask_pad is None else kv.mask_pad[:, None, None]
        if mask_attn is None:
            return padded
        pairs = (queries.shape[2], kv.key.shape[2])
        shapes = (queries.shape[0], *pairs), pairs, (1, *pairs)
        mask = checked_mask(type(self).__name__, "mask_attn", mask_attn, *shapes)
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
        return mask if padded is None else mask | padded

    def _attend(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        mask_pad: Array | None,
        mask_attn: Array | None = None,
        segment_ids: Array | None = None,
        **options: Any,
    ) -> Array:
        """Run on whole sequences. Without a key, it is self-attention."""
        positions = None
        if key is None or key is query:
            key, query = query, self._with_finite_padding("query", query, mask_pad)
            if segment_ids is not None:
                positions = position_ids.in_segments(query.shape[:2], segment_ids, mask_pad)
            else:
                positions = self._padded_positions(mask_pad)
        elif segment_ids is not None:
            raise ValueError(
                f"{type(self).__name__} got segment_ids with another sequence to attend to, but "
                "takes them only for self-attention. Pass mask_attn instead."
            )
        kv = self._project_kv(key, key if value is None else value, mask_pad, positions)
        queries, gate = self._queries(query, positions)
        mask = self._combined_mask(queries, kv, mask_attn)
        options |= self._options(queries, kv)
        y = ops.attention(queries, kv.key, kv.value, mask, segment_ids=segment_ids, **options)
        return self._joined(y, gate)

    def _memory(self, context: Array, mask_pad: Array | None) -> KeyValue:
        """Project what is attended to and zero its padding, once for all steps of decoding."""
        key, value, mask_pad = self._project_kv(context, context, mask_pad)
        if mask_pad is not None:
            key, value = (ops.mask_fill(x, mask_pad[:, None, :, None], 0) for x in (key, value))
        return KeyValue(key, value, mask_pad)

    def _attend_to_memory(self, query: Array, memory: KeyValue) -> Array:
        """A run of rows may share a row of memory, as beams do. They attend as grouped heads."""
        (queries, gate), batch = self._queries(query), len(memory.key)
        rows, heads, *rest = queries.shape
        if rows % batch:
            check_cached_rows(query, memory.key)
        mask, options = self._combined_mask(queries, memory, None), self._options(queries, memory)
        grouped = ops.swap_dims(queries.reshape(batch, rows // batch, heads, *rest), 1, 2)
        y = attention_in_ranges(
            ops.flatten(grouped, 1, 2), memory.key, memory.value, None, mask, **options
        )
        return self._joined(ops.flatten(ops.swap_dims(y.reshape(grouped.shape), 1, 2), 0, 1), gate)

    def _options(self, queries: Array, kv: KeyValue, at: Array | None = None) -> dict[str, Any]:
        steps, keys, drops = queries.shape[2], kv.key.shape[2], self.dropout.is_active
        return {
            "quiet_softmax": self.quiet_softmax,
            "dropout": self.dropout.prob if drops else 0.0,
            "dropout_key": next_key() if drops else None,
            **self._score_options(jnp.arange(keys - steps, keys)[None] if at is None else at, keys),
        }

    def _joined(self, heads: Array, gate: Array | None = None) -> Array:
        heads = ops.swap_dims(heads, 1, 2)
        heads = heads if gate is None else ops.mul(heads, ops.sigmoid(gate))
        return self.output(ops.flatten(heads, 2))


class DecodingAttention(BaseAttention):
    """Those that can run causal self-attention over a KV cache."""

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
        x = self._with_finite_padding("query", x, mask_pad)
        (batch, steps, _), length = x.shape, cache.key.shape[2]
        at = position_ids.after(cache, x, mask_pad)
        end = at[:, -1] + 1 if steps else cache.position
        advice = f"at most the cache's length, {length}. Make a longer one with init_cache"
        require("decode", "a row's count of steps", end, end <= length, advice)
        queries, gate = self._queries(x, Positions(at))
        keys = self._heads("key", x, Positions(at))
        places = at if mask_pad is None else jnp.where(mask_pad, length, at)

        def written(old: Array, new: Array) -> Array:
            cells = old.at[jnp.arange(batch)[:, None], :, places]
            return cells.set(new.swapaxes(1, 2).astype(old.dtype), mode="drop")

        kv = KeyValue(written(cache.key, keys), written(cache.value, self._heads("value", x)), None)
        options = self._options(queries, kv, at)
        if not options.pop("is_causal", True):
            raise ValueError("decode got a layer with is_causal=False, but expected a causal one.")
        ranges = key_ranges.around(at, length, True, options.pop("window", None))
        y = self._joined(attention_in_ranges(queries, kv.key, kv.value, ranges, **options), gate)
        filled = cache._replace(key=kv.key, value=kv.value, position=end)
        return nan_unless((end <= length)[:, None, None], y), filled


class Attention(DecodingAttention):
    """Attention over `[batch, steps, d_model]`, with the options of BERT, Llama, Qwen3 and T5.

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
        softcap: Caps each scaled score `s` as `softcap * tanh(s / softcap)`.
        query_norm: QK norm: normalizes each head of a query, before RoPE.
        key_norm: Likewise for a key.
        output_gate: For gated attention. `query` is then twice as wide: each head's query is
            followed by a gate, whose sigmoid multiplies the head's output.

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
    softcap: float | None = None
    query_norm: Module | None = None
    key_norm: Module | None = None
    output_gate: bool = False

    def forward(
        self,
        x: Array,
        context: Array | None = None,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        segment_ids: Array | None = None,
    ) -> Array:
        """Attend, and return the shape of `x`.

        Args:
            x: `[batch, steps, d_model]`.
            context: `[batch, keys, d_model]`, for cross-attention. By default, `x`.
            mask_pad: `[batch, keys]`, true at the padding of the keys.
            mask_attn: `[batch, steps, keys]` or `[steps, keys]`, true where a step may not see a
                key.
            segment_ids: `[batch, steps]`, for packed documents. A step sees only the run of equal
                ids that it lies in, and positions start again in each run.
        """
        return self._attend(x, context, None, mask_pad, mask_attn, segment_ids)

    def _queries(self, x: Array, positions: Positions | None = None) -> tuple[Array, Array | None]:
        if not self.output_gate:
            return super()._queries(x, positions)
        y = self.query(sequences(type(self).__name__, "query", x, self.query.d_input))
        queries, gate = jnp.split(y.reshape(*y.shape[:2], self.n_heads, 2 * self._d_head), 2, 3)
        return self._positioned("query", queries, positions), gate

    def _positioned(self, name: str, heads: Array, positions: Positions | None) -> Array:
        if (norm := getattr(self, f"{name}_norm")) is not None:
            heads = ops.cast(norm(heads), heads.dtype)  # Mixed precision gives norms float32.
        heads = ops.swap_dims(heads, 1, 2)
        if self.rope is None:
            return heads
        at, lengths = (None if x is None else x[:, None] for x in positions or (None, None))
        return self.rope(heads, at, lengths=lengths)

    def _padded_positions(self, mask_pad: Array | None) -> Positions | None:
        if mask_pad is None or not getattr(self.rope, "_depends_on_length", False):
            return None
        return position_ids.without_padding(jnp.asarray(mask_pad))

    def _score_options(self, at: Array, keys: int) -> dict[str, Any]:
        bias = None if self.position_bias is None else self.position_bias(at, jnp.arange(keys))
        return {
            "attn_bias": bias,
            "scale": self.scale,
            "softcap": self.softcap,
            "is_causal": self.is_causal,
            "window": self.window,
        }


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
        softcap: Caps each scaled score `s` as `softcap * tanh(s / softcap)`.
        qk_norm: The norm of each head of the queries, and another of the keys, before RoPE.
        rope: Rotary position embedding for the queries and the keys.
        output_gate: Whether a sigmoid gate multiplies each head's output, as in Qwen3.5.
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
    softcap: PositiveFloat | None = None
    qk_norm: RmsNormConfig | None = None
    rope: RopeConfig | None = None
    output_gate: bool = False
    dropout: Fraction = 0.0
    qkv_bias: bool = True
    output_bias: bool = True
    initializer: Initializer = DEFAULT_INITIALIZER

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_head is None:
            check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        check_divides("n_heads_kv", self.n_heads_kv or 1, "n_heads", self.n_heads)
        sizes = {
            "rope.d_head": self.rope and self.rope.d_head,
            "qk_norm.d_model": self.qk_norm and self.qk_norm.d_model,
        }
        for name, size in sizes.items():
            if size not in (None, self._d_head):
                raise ValueError(f"{name} is {size}, but a head has {self._d_head}.")
        return self

    @property
    def _d_head(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    def init(self, key: Array, position_bias: RelativePositionBias | None = None) -> Attention:
        """Return the layer, with weights drawn from `key`. Layers may share a `position_bias`."""
        inner, shared = (self._d_head * x for x in (self.n_heads, self.n_heads_kv or self.n_heads))
        sizes = (2 * inner if self.output_gate else inner, shared, shared)
        projections = [(self.d_model, size, self.qkv_bias) for size in sizes]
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
            softcap=self.softcap,
            query_norm=self.qk_norm.init() if self.qk_norm else None,
            key_norm=self.qk_norm.init() if self.qk_norm else None,
            output_gate=self.output_gate,
        )
