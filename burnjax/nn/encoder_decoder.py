"""Transformer encoder and decoder.

Neither ends in a norm of its own. The norms keep Burn's names: with `norm_first`, the last one
serves the first sublayer.
"""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax.core import Config, Module
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.activation import Activation, GeluConfig
from burnjax.nn.checks import check_divides
from burnjax.nn.dropout import Dropout
from burnjax.nn.feed_forward import PositionWiseFeedForward, PositionWiseFeedForwardConfig
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Initializer
from burnjax.nn.kv_cache import KVCache
from burnjax.nn.multi_head_attention import MultiHeadAttention, MultiHeadAttentionConfig
from burnjax.nn.normalization import LayerNorm, LayerNormConfig
from burnjax.nn.transformer import BaseBlock, Sublayer, Sublayers, decode_blocks

T = TypeVar("T")


def in_norm_first_order(norms: list[T]) -> list[T]:
    """Order `norm_1`, `norm_2`, ... by the sublayer that each serves under `norm_first`."""
    return [norms[-1], *norms[:-1]]


def _paired(block: Any, layers: list[Module], norms: list[LayerNorm]) -> list[Sublayer]:
    norms = in_norm_first_order(norms) if block.norm_first else norms
    pairs = zip(layers, norms, strict=True)
    return [Sublayer(layer, norm, block.dropout, block.norm_first) for layer, norm in pairs]


class TransformerEncoderLayer(BaseBlock):
    """One layer of a `TransformerEncoder`: self-attention, and then a feed-forward layer.

    Each of these sublayers `f` keeps the shape `[batch, steps, d_model]`, and has a residual
    connection:

        x = norm(x + dropout(f(x)))  # Post-norm, the default.
        x = x + dropout(f(norm(x)))  # Pre-norm, with norm_first.

    Attributes:
        mha: The self-attention.
        pwff: The feed-forward layer.
        norm_1: After the attention. With `norm_first`, before the feed-forward layer.
        norm_2: After the feed-forward layer. With `norm_first`, before the attention.
    """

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
        segment_ids: Array | None = None,
    ) -> Array:
        """Run the layer. The arguments are those of `TransformerEncoder.forward`."""
        masks = {"mask_pad": mask_pad, "mask_attn": mask_attn, "segment_ids": segment_ids}
        return self._run(x, masks | {"is_causal": is_causal})

    def decode(
        self, x: Array, cache: KVCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KVCache]:
        """Run the layer causally on new steps, as `TransformerEncoder.decode` does."""
        return self._decode(x, cache, mask_pad)

    def _sublayers(self) -> Sublayers:
        own, mlp = _paired(self, [self.mha, self.pwff], [self.norm_1, self.norm_2])
        return Sublayers(own, None, mlp)


class TransformerDecoderLayer(BaseBlock):
    """One layer of a `TransformerDecoder`: self-attention, cross-attention and feed-forward.

    Each sublayer has a residual connection and a norm, as in a `TransformerEncoderLayer`.

    Attributes:
        cross_attn: The attention to the memory.
        self_attn: The self-attention.
        pwff: The feed-forward layer.
        norm_1: After the self-attention. With `norm_first`, before the cross-attention.
        norm_2: After the cross-attention. With `norm_first`, before the feed-forward layer.
        norm_3: After the feed-forward layer. With `norm_first`, before the self-attention.
    """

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
        """Run the layer. The arguments are those of `TransformerDecoder.forward`."""
        masks = {"mask_pad": target_mask_pad, "mask_attn": target_mask_attn, "is_causal": is_causal}
        return self._run(x, masks, memory, mask_pad=memory_mask_pad, mask_attn=memory_mask_attn)

    def decode(
        self,
        x: Array,
        cache: KVCache,
        memory: Array | None = None,
        *,
        target_mask_pad: Array | None = None,
        memory_mask_pad: Array | None = None,
    ) -> tuple[Array, KVCache]:
        """Run the layer causally on new steps, as `TransformerDecoder.decode` does."""
        given = self._projected(memory, memory_mask_pad)
        kv = given or cache.memory
        if kv is None or (given and cache.memory):
            raise ValueError(
                f"decode got the memory {'twice' if given else 'nowhere'}, but expected it once. "
                "Give it to init_cache, which projects it for all steps, or to each decode."
            )
        y, filled = self._decode(x, cache._replace(memory=kv), target_mask_pad)
        return y, filled._replace(memory=cache.memory)

    def _sublayers(self) -> Sublayers:
        layers = [self.self_attn, self.cross_attn, self.pwff]
        return Sublayers(*_paired(self, layers, [self.norm_1, self.norm_2, self.norm_3]))


class TransformerEncoder(Module):
    """A stack of `TransformerEncoderLayer`s, which keeps the shape `[batch, steps, d_model]`.

    With `is_causal`, it is the body of a decoder-only model such as GPT. It adds no positional
    encoding, and ends in no norm of its own.

    >>> config = nn.TransformerEncoderConfig(d_model=4, d_ff=4, n_heads=2, n_layers=1)
    >>> config.init(key).valid()(jnp.ones((1, 3, 4)), is_causal=True).shape
    (1, 3, 4)
    """

    layers: list[TransformerEncoderLayer]

    def forward(
        self,
        x: Array,
        *,
        mask_pad: Array | None = None,
        mask_attn: Array | None = None,
        is_causal: bool = False,
        segment_ids: Array | None = None,
    ) -> Array:
        """Run each layer in turn.

        Args:
            x: `[batch, steps, d_model]`.
            mask_pad: `[batch, steps]`, true at padding. PyTorch's `src_key_padding_mask`.
            mask_attn: `[batch, steps, steps]` or `[steps, steps]`, true where a query may not see a
                key.
            is_causal: Whether to hide the steps that come after each step.
            segment_ids: `[batch, steps]`, for packed documents. A step sees only the run of equal
                ids that it lies in.
        """
        masks = {"mask_pad": mask_pad, "mask_attn": mask_attn, "segment_ids": segment_ids}
        for layer in self.layers:
            x = layer(x, is_causal=is_causal, **masks)
        return x

    def init_cache(self, batch: int, length: int) -> tuple[KVCache, ...]:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` steps."""
        return tuple(layer.init_cache(batch, length) for layer in self.layers)

    def decode(
        self, x: Array, cache: tuple[KVCache, ...], *, mask_pad: Array | None = None
    ) -> tuple[Array, tuple[KVCache, ...]]:
        """Run causally on new steps, which follow those in the KV cache.

        Going past the cache's length raises, or gives NaN under jit.

        Args:
            x: `[batch, steps, d_model]`, with one step or several.
            cache: From `init_cache`, or from the last `decode`.
            mask_pad: `[batch, steps]`, true at padding, which takes no room in the cache.

        Returns:
            The output in the shape of `x`, and the cache with these steps added.
        """
        return decode_blocks(self.layers, x, cache, mask_pad=mask_pad)


class TransformerDecoder(Module):
    """A stack of `TransformerDecoderLayer`s: the decoder of an encoder-decoder model.

    It keeps the shape `[batch, steps, d_model]`, and also attends to a memory, such as an encoder's
    output. It ends in no norm of its own. For a decoder-only model, use `TransformerEncoder` with
    `is_causal`.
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
        """Run each layer in turn. Nothing is masked unless asked for, not even later steps.

        Args:
            x: The target sequence, `[batch, steps, d_model]`.
            memory: `[batch, memory_steps, d_model]`.
            target_mask_pad: `[batch, steps]`, true at the padding of `x`.
            target_mask_attn: `[batch, steps, steps]` or `[steps, steps]`, true where a step may not
                see another.
            memory_mask_pad: `[batch, memory_steps]`, true at the padding of `memory`.
            memory_mask_attn: `[batch, steps, memory_steps]` or `[steps, memory_steps]`, true where
                a step may not see a step of `memory`.
            is_causal: Whether self-attention hides the steps that come after each step.
        """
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
    ) -> tuple[KVCache, ...]:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` steps.

        The keys and values of a `memory` that is given here are projected once, and cached too.
        """
        return tuple(
            layer.init_cache(batch, length, memory, memory_mask_pad=memory_mask_pad)
            for layer in self.layers
        )

    def decode(
        self,
        x: Array,
        cache: tuple[KVCache, ...],
        memory: Array | None = None,
        *,
        target_mask_pad: Array | None = None,
        memory_mask_pad: Array | None = None,
    ) -> tuple[Array, tuple[KVCache, ...]]:
        """Run causally on new steps, which follow those in the KV cache.

        Give `memory` and its mask here, unless `init_cache` got them. `target_mask_pad` covers the
        new steps alone.

        Returns:
            The output in the shape of `x`, and the cache with these steps added.
        """
        masks = {"target_mask_pad": target_mask_pad, "memory_mask_pad": memory_mask_pad}
        return decode_blocks(self.layers, x, cache, memory, **masks)


class _TransformerConfig(Config):
    """What the encoder and the decoder share.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        d_ff: The hidden size of each feed-forward layer. PyTorch's `dim_feedforward`.
        n_heads: The number of attention heads. It must divide `d_model`.
        n_layers: The number of layers.
        dropout: The dropout probability for the attention weights, the feed-forward layers' hidden
            values, and each sublayer's output.
        norm_first: Whether to normalize each sublayer's input (pre-norm) instead of the residual
            sum after it (post-norm).
        quiet_softmax: Whether to add 1 to the softmax's denominator, so that a query can attend to
            nothing.
        initializer: How the linear layers are drawn.
        activation: The feed-forward layers' activation: a config, or its name, such as `"relu"`.
        layer_norm_eps: The `epsilon` of each `LayerNorm`.
    """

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
    """Builds a `TransformerEncoder`."""

    def init(self, key: Array) -> TransformerEncoder:
        """Return the stack, in which each layer has its own weights, drawn from `key`."""
        return TransformerEncoder(self._layers(TransformerEncoderLayer, 1, key))


class TransformerDecoderConfig(_TransformerConfig):
    """Builds a `TransformerDecoder`."""

    def init(self, key: Array) -> TransformerDecoder:
        """Return the stack, in which each layer has its own weights, drawn from `key`."""
        return TransformerDecoder(self._layers(TransformerDecoderLayer, 2, key))
