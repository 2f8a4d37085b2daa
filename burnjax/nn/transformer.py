"""The Transformer's encoder and decoder, over `[batch, steps, d_model]`.

Neither ends in a norm of its own. The norms keep Burn's names: with `norm_first`, the last one
serves the first sublayer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, GeluConfig
from burnjax.nn.attention import MultiHeadAttention, MultiHeadAttentionConfig
from burnjax.nn.checks import check_divides, sequences
from burnjax.nn.dropout import Dropout
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.kv_cache import KeyValue, KeyValueCache
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.normalization import LayerNorm, LayerNormConfig

T = TypeVar("T")
Sublayer = Callable[[Array], Array]


class PositionWiseFeedForward(Module):
    """Maps `[..., d_model]` through a wider layer and back."""

    linear_inner: Linear
    linear_outer: Linear
    dropout: Dropout
    activation: Module

    def forward(self, x: Array) -> Array:
        return self.linear_outer(self.dropout(self.activation(self.linear_inner(x))))


class PositionWiseFeedForwardConfig(Config):
    d_model: PositiveInt
    d_ff: PositiveInt
    dropout: Fraction = 0.1
    initializer: Initializer = DEFAULT_INITIALIZER
    activation: Activation = GeluConfig()

    def init(self, key: Array) -> PositionWiseFeedForward:
        inner_key, outer_key = split_key(key, 2)
        return PositionWiseFeedForward(
            LinearConfig(self.d_model, self.d_ff, initializer=self.initializer).init(inner_key),
            LinearConfig(self.d_ff, self.d_model, initializer=self.initializer).init(outer_key),
            Dropout(self.dropout),
            self.activation.init(),
        )


def in_norm_first_order(norms: list[T]) -> list[T]:
    """Order `norm_1`, `norm_2`, ... by the sublayer that each serves under `norm_first`."""
    return [norms[-1], *norms[:-1]]


def _residuals(
    layer: "TransformerEncoderLayer | TransformerDecoderLayer",
    x: Array,
    norms: list[LayerNorm],
    sublayers: list[Sublayer],
) -> Array:
    x = sequences(type(layer).__name__, "input", x, layer.pwff.linear_inner.d_input)
    if layer.norm_first:
        for norm, sublayer in zip(in_norm_first_order(norms), sublayers, strict=True):
            x = ops.add(x, layer.dropout(sublayer(norm(x))))
    else:
        for norm, sublayer in zip(norms, sublayers, strict=True):
            x = norm(ops.add(x, layer.dropout(sublayer(x))))
    return x


class _Decoding:
    """Self-attention as a sublayer that reads and advances a cache."""

    def __init__(self, layer: MultiHeadAttention, cache: KeyValueCache, mask_pad: Array | None):
        self._layer, self.cache, self._mask_pad = layer, cache, mask_pad

    def __call__(self, x: Array) -> Array:
        y, self.cache = self._layer.decode(x, self.cache, mask_pad=self._mask_pad)
        return y


class TransformerEncoderLayer(Module):
    """Self-attention over `[batch, steps, d_model]`, and then a feed-forward layer."""

    mha: MultiHeadAttention
    pwff: PositionWiseFeedForward
    norm_1: LayerNorm
    norm_2: LayerNorm
    dropout: Dropout
    norm_first: bool

    def forward(
        self,
        x: Array,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        return self._run(
            x, lambda x: self.mha(x, mask_pad=mask_pad, mask_attn=mask_attn, is_causal=is_causal)
        )

    def init_cache(self, batch: int, length: int) -> KeyValueCache:
        return self.mha.init_cache(batch, length)

    def decode(
        self, x: Array, cache: KeyValueCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KeyValueCache]:
        attend = _Decoding(self.mha, cache, mask_pad)
        return self._run(x, attend), attend.cache

    def _run(self, x: Array, attend: Sublayer) -> Array:
        return _residuals(self, x, [self.norm_1, self.norm_2], [attend, self.pwff])


class DecoderCache(NamedTuple):
    own: KeyValueCache
    memory: KeyValue | None  # The encoder's output, projected once.


class TransformerDecoderLayer(Module):
    """One layer of a `TransformerDecoder`: self-attention, attention to a memory, feed-forward."""

    cross_attn: MultiHeadAttention
    self_attn: MultiHeadAttention
    pwff: PositionWiseFeedForward
    norm_1: LayerNorm
    norm_2: LayerNorm
    norm_3: LayerNorm
    dropout: Dropout
    norm_first: bool

    def forward(
        self,
        x: Array,
        memory: Array,
        *,
        target_mask_pad: Array | None = None,
        target_mask_attn: Array | None = None,
        memory_mask_pad: Array | None = None,
        memory_mask_attn: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        return self._run(
            x,
            lambda x: self.self_attn(
                x, mask_pad=target_mask_pad, mask_attn=target_mask_attn, is_causal=is_causal
            ),
            lambda x: self.cross_attn(
                x, memory, mask_pad=memory_mask_pad, mask_attn=memory_mask_attn
            ),
        )

    def init_cache(
        self,
        batch: int,
        length: int,
        memory: Array | None = None,
        *,
        memory_mask_pad: Array | None = None,
    ) -> DecoderCache:
        own = self.self_attn.init_cache(batch, length)
        return DecoderCache(own, self._projected(memory, memory_mask_pad))

    def decode(
        self,
        x: Array,
        cache: DecoderCache,
        memory: Array | None = None,
        *,
        target_mask_pad: Array | None = None,
        memory_mask_pad: Array | None = None,
    ) -> tuple[Array, DecoderCache]:
        given = self._projected(memory, memory_mask_pad)
        recalled = given or cache.memory
        if recalled is None or (given and cache.memory):
            raise ValueError(
                f"decode got the memory {'twice' if given else 'nowhere'}, but expected it once. "
                "Give it to init_cache, which projects it for all steps, or to each decode."
            )
        attend = _Decoding(self.self_attn, cache.own, target_mask_pad)
        y = self._run(x, attend, lambda x: self.cross_attn._attend(x, recalled))
        return y, cache._replace(own=attend.cache)

    def _projected(self, memory: Array | None, mask_pad: Array | None) -> KeyValue | None:
        if memory is None and mask_pad is not None:
            raise ValueError("Got memory_mask_pad without the memory. Pass them together.")
        return None if memory is None else self.cross_attn._project_kv(memory, memory, mask_pad)

    def _run(self, x: Array, attend: Sublayer, recall: Sublayer) -> Array:
        norms = [self.norm_1, self.norm_2, self.norm_3]
        return _residuals(self, x, norms, [attend, recall, self.pwff])


class _Stack(Module):
    layers: list[Any]

    def _decode(self, x: Array, cache: Any, *args: Any, **masks: Any) -> tuple[Array, Any]:
        advanced = []
        for layer, own in zip(self.layers, cache, strict=True):
            x, own = layer.decode(x, own, *args, **masks)
            advanced.append(own)
        return x, tuple(advanced)


class TransformerEncoder(_Stack):
    """Self-attention layers over `[batch, steps, d_model]`. With `is_causal`, a GPT's body."""

    layers: list[TransformerEncoderLayer]

    def forward(
        self,
        x: Array,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        """The masks are those of `MultiHeadAttention`."""
        for layer in self.layers:
            x = layer(x, mask_pad=mask_pad, mask_attn=mask_attn, is_causal=is_causal)
        return x

    def init_cache(self, batch: int, length: int) -> tuple[KeyValueCache, ...]:
        """Return an empty cache for `decode`, with room for `length` steps."""
        return tuple(layer.init_cache(batch, length) for layer in self.layers)

    def decode(
        self, x: Array, cache: tuple[KeyValueCache, ...], *, mask_pad: Array | None = None
    ) -> tuple[Array, tuple[KeyValueCache, ...]]:
        """Go on with a causal pass, by one step or several. `mask_pad` covers these steps."""
        return self._decode(x, cache, mask_pad=mask_pad)


class TransformerDecoder(_Stack):
    """Layers over `[batch, steps, d_model]` that also attend to a memory.

    The memory, such as an encoder's output, is `[batch, memory_steps, d_model]`.
    """

    layers: list[TransformerDecoderLayer]

    def forward(
        self,
        x: Array,
        memory: Array,
        *,
        target_mask_pad: Array | None = None,
        target_mask_attn: Array | None = None,
        memory_mask_pad: Array | None = None,
        memory_mask_attn: Array | None = None,
        is_causal: bool = False,
    ) -> Array:
        """The target masks and `is_causal` act on `x`. Nothing is hidden unless asked for."""
        for layer in self.layers:
            x = layer(
                x,
                memory,
                target_mask_pad=target_mask_pad,
                target_mask_attn=target_mask_attn,
                memory_mask_pad=memory_mask_pad,
                memory_mask_attn=memory_mask_attn,
                is_causal=is_causal,
            )
        return x

    def init_cache(
        self,
        batch: int,
        length: int,
        memory: Array | None = None,
        *,
        memory_mask_pad: Array | None = None,
    ) -> tuple[DecoderCache, ...]:
        """Return an empty cache for `decode`. A `memory` given here is projected only once."""
        return tuple(
            layer.init_cache(batch, length, memory, memory_mask_pad=memory_mask_pad)
            for layer in self.layers
        )

    def decode(
        self,
        x: Array,
        cache: tuple[DecoderCache, ...],
        memory: Array | None = None,
        *,
        target_mask_pad: Array | None = None,
        memory_mask_pad: Array | None = None,
    ) -> tuple[Array, tuple[DecoderCache, ...]]:
        """Go on with a causal pass. Give `memory` here, unless `init_cache` got it."""
        return self._decode(
            x, cache, memory, target_mask_pad=target_mask_pad, memory_mask_pad=memory_mask_pad
        )


class _TransformerConfig(Config):
    d_model: PositiveInt
    d_ff: PositiveInt
    n_heads: PositiveInt
    n_layers: PositiveInt
    dropout: Fraction = 0.1
    norm_first: bool = False
    quiet_softmax: bool = False
    initializer: Initializer = DEFAULT_INITIALIZER
    activation: Activation = GeluConfig()
    layer_norm_eps: PositiveFloat = 1e-5

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        return self

    def _layers(self, layer: Callable[..., Any], attentions: int, key: Array) -> list[Any]:
        shared: dict[str, Any] = {"dropout": self.dropout, "initializer": self.initializer}
        attention = MultiHeadAttentionConfig(
            self.d_model, self.n_heads, quiet_softmax=self.quiet_softmax, **shared
        )
        pwff = PositionWiseFeedForwardConfig(
            self.d_model, self.d_ff, activation=self.activation, **shared
        )
        norm = LayerNormConfig(self.d_model, epsilon=self.layer_norm_eps)

        def draw(key: Array) -> Any:
            pwff_key, *keys = split_key(key, attentions + 1)
            norms = [norm.init() for _ in range(attentions + 1)]
            sublayers = [*map(attention.init, keys), pwff.init(pwff_key)]
            return layer(*sublayers, *norms, Dropout(self.dropout), self.norm_first)

        return [draw(key) for key in split_key(key, self.n_layers)]


class TransformerEncoderConfig(_TransformerConfig):
    """`norm_first` normalizes each sublayer's input, instead of the sum that follows it."""

    def init(self, key: Array) -> TransformerEncoder:
        return TransformerEncoder(self._layers(TransformerEncoderLayer, 1, key))


class TransformerDecoderConfig(_TransformerConfig):
    """`norm_first` normalizes each sublayer's input, instead of the sum that follows it."""

    def init(self, key: Array) -> TransformerDecoder:
        return TransformerDecoder(self._layers(TransformerDecoderLayer, 2, key))
