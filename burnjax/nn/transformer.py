"""Transformer block: its norms, attention and MLP are free parts."""

import abc
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

from jax import Array
from pydantic import (
    SerializeAsAny,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from burnjax import ops
from burnjax.core import Config, Module, field
from burnjax.core.config import Fraction
from burnjax.core.scope import split_key
from burnjax.nn.attention import Attention, AttentionConfig, BaseAttention, with_finite_padding
from burnjax.nn.checks import sequences
from burnjax.nn.dropout import Dropout
from burnjax.nn.feed_forward import GatedMlpConfig, PositionWiseFeedForwardConfig
from burnjax.nn.kv_cache import KeyValue, KVCache
from burnjax.nn.linear_attention import GatedDeltaNetConfig
from burnjax.nn.normalization import LayerNormConfig, RmsNormConfig


class Sublayer(NamedTuple):
    """An attention or an MLP, with the norms and the dropout around it."""

    layer: Any
    norm: Module
    dropout: Dropout
    norm_first: bool
    output_norm: Module | None = None

    def input_of(self, x: Array) -> Array:
        return self.norm(x) if self.norm_first else x

    def residual(self, x: Array, output: Array) -> Array:
        output = output if self.output_norm is None else self.output_norm(output)
        x = ops.add(x, self.dropout(output))
        return x if self.norm_first else self.norm(x)

    def run(self, x: Array, function: Callable[[Any, Array], Array]) -> Array:
        """Return `x` after this sublayer, whose output is `function(layer, input)`."""
        return self.residual(x, function(self.layer, self.input_of(x)))


class Sublayers(NamedTuple):
    attention: Sublayer
    cross_attention: Sublayer | None
    mlp: Sublayer


class BaseBlock(Module):
    """All Transformer blocks' implementation. Each says which of its fields is which sublayer."""

    @abc.abstractmethod
    def _sublayers(self) -> Sublayers: ...

    def _run(
        self, x: Array, masks: dict[str, Any], memory: Array | None = None, **memory_masks: Any
    ) -> Array:
        own, cross, mlp = self._checked_sublayers(x, memory)
        x = with_finite_padding(type(own.layer).__name__, x, masks["mask_pad"])
        x = own.run(x, lambda attention, x: attention(x, **masks))
        if cross is not None:
            x = cross.run(x, lambda attention, x: attention(x, memory, **memory_masks))
        return mlp.run(x, lambda layer, x: layer(x))

    def _decode(self, x: Array, cache: KVCache, mask_pad: Array | None) -> tuple[Array, KVCache]:
        own, cross, mlp = self._checked_sublayers(x, memory := getattr(cache, "memory", None))
        y, filled = own.layer.decode(own.input_of(x), cache, mask_pad=mask_pad)
        x = own.residual(x, y)
        if cross is not None:
            x = cross.run(x, lambda attention, x: attention._attend_to_memory(x, memory))
        return mlp.run(x, lambda layer, x: layer(x)), filled

    def init_cache(
        self,
        batch: int,
        length: int,
        memory: Array | None = None,
        *,
        memory_mask_pad: Array | None = None,
    ) -> KVCache:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` steps.

        For a cross-attention, the keys and values of `memory` are projected once, and cached too.
        """
        cache: KVCache = self._sublayers().attention.layer.init_cache(batch, length)
        projected = self._projected(memory, memory_mask_pad)
        return cache if projected is None else cache._replace(memory=projected)

    def _projected(self, memory: Array | None, mask_pad: Array | None) -> KeyValue | None:
        if memory is None:
            if mask_pad is not None:
                raise ValueError("Got memory_mask_pad without the memory. Pass them together.")
            return None
        cross = self._sublayers_for(memory).cross_attention
        return cross and cross.layer._memory(memory, mask_pad)

    def _checked_sublayers(self, x: Array, memory: object) -> Sublayers:
        sublayers = self._sublayers_for(memory)
        if isinstance(layer := sublayers.attention.layer, BaseAttention):  # Others check their own.
            sequences(type(self).__name__, "input", x, layer.query.d_input)
        return sublayers

    def _sublayers_for(self, memory: object) -> Sublayers:
        sublayers = self._sublayers()
        if (memory is None) != (sublayers.cross_attention is None):
            got, has = ("no", "a") if memory is None else ("a", "no")
            raise ValueError(
                f"{type(self).__name__} got {got} memory, but has {has} cross-attention."
            )
        return sublayers


def decode_blocks(
    blocks: Sequence[Any], x: Array, cache: Sequence[Any], *args: Any, **masks: Array | None
) -> tuple[Array, tuple[Any, ...]]:
    """Pass new steps through the `decode` of each block, with its own cache."""
    caches = []
    for block, own in zip(blocks, cache, strict=True):
        x, own = block.decode(x, own, *args, **masks)
        caches.append(own)
    return x, tuple(caches)


class TransformerBlock(BaseBlock):
    """Self-attention, any cross-attention, and an MLP, over `[batch, steps, d_model]`.

    Each of these sublayers `f` has a norm and a residual connection:

        x = x + dropout(f(norm(x)))  # Pre-norm, the default.
        x = norm(x + dropout(f(x)))  # Post-norm, as in BERT.

    Attributes:
        attention_norm: Any module that keeps the shape, as are `mlp_norm` and `mlp`.
        attention: The self-attention, or another token mixer that is called like it, and for
            decoding has its `init_cache` and `decode`.
        dropout: Follows each attention.
        mlp_dropout: Follows the MLP.
        cross_attention: Attends to an encoder's output, with `cross_attention_norm`.
        attention_output_norm: Normalizes the self-attention's output before it is added, as in
            Gemma 2.
        mlp_output_norm: Likewise for the MLP.

    >>> norm = nn.RmsNormConfig(8)
    >>> attention, mlp = nn.AttentionConfig(8, 2).init(key), nn.GatedMlpConfig(8, 16).init(key)
    >>> nn.TransformerBlock(norm.init(), attention, norm.init(), mlp)(jnp.ones((1, 3, 8))).shape
    (1, 3, 8)
    """

    attention_norm: Module
    attention: Any
    mlp_norm: Module
    mlp: Module
    norm_first: bool = field(default=True, kw_only=True)
    dropout: Dropout = field(default_factory=lambda: Dropout(0.0), kw_only=True)
    mlp_dropout: Dropout = field(default_factory=lambda: Dropout(0.0), kw_only=True)
    cross_attention_norm: Module | None = field(default=None, kw_only=True)
    cross_attention: Attention | None = field(default=None, kw_only=True)
    attention_output_norm: Module | None = field(default=None, kw_only=True)
    mlp_output_norm: Module | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.cross_attention is None) != (self.cross_attention_norm is None):
            raise ValueError("TransformerBlock needs cross_attention and its norm, or neither.")

    def forward(
        self,
        x: Array,
        memory: Array | None = None,
        *,
        mask_pad: Array | None = None,
        segment_ids: Array | None = None,
        memory_mask_pad: Array | None = None,
        memory_mask_attn: Array | None = None,
    ) -> Array:
        """Run the block, with the masks of `Attention.forward`. `memory` is for cross-attention."""
        masks = {"mask_pad": mask_pad, "segment_ids": segment_ids}
        return self._run(x, masks, memory, mask_pad=memory_mask_pad, mask_attn=memory_mask_attn)

    def decode(
        self, x: Array, cache: KVCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, KVCache]:
        """Run the block on new steps, as `Attention.decode` does."""
        return self._decode(x, cache, mask_pad)

    def _sublayers(self) -> Sublayers:
        first, cross_norm = self.norm_first, self.cross_attention_norm
        return Sublayers(
            Sublayer(
                self.attention, self.attention_norm, self.dropout, first, self.attention_output_norm
            ),
            None
            if cross_norm is None
            else Sublayer(self.cross_attention, cross_norm, self.dropout, first),
            Sublayer(self.mlp, self.mlp_norm, self.mlp_dropout, first, self.mlp_output_norm),
        )


def _own_or_known(value: Any, known: ValidatorFunctionWrapHandler) -> Any:
    is_sublayer = isinstance(value, Config) and hasattr(value, "d_model") and hasattr(value, "init")
    return value if is_sublayer else known(value)


# Any config with a `d_model` and an `init(key)` passes. A table must be one of the named classes.
_OR_ANOTHER = WrapValidator(_own_or_known)


class TransformerBlockConfig(Config):
    """Builds a `TransformerBlock` with self-attention and an MLP.

    Attributes:
        attention: The self-attention, or another token mixer.
        mlp: The MLP. Either may be any config with a `d_model` and an `init(key)`.
        norm: Each sublayer has one of these.
        norm_first: Whether that comes before the sublayer (pre-norm), or after the residual sum.
        output_norms: Whether each sublayer has another, on its output, as in Gemma 2.
        dropout: The dropout probability on each sublayer's output.

    >>> parts = nn.AttentionConfig(8, 2), nn.GatedMlpConfig(8, 16), nn.RmsNormConfig(8)
    >>> nn.TransformerBlockConfig(*parts).init(key)(jnp.ones((1, 3, 8))).shape
    (1, 3, 8)
    """

    attention: Annotated[SerializeAsAny[AttentionConfig | GatedDeltaNetConfig], _OR_ANOTHER]
    # The second of each pair has one more field, by which its JSON is told from the first's.
    mlp: Annotated[SerializeAsAny[PositionWiseFeedForwardConfig | GatedMlpConfig], _OR_ANOTHER]
    norm: RmsNormConfig | LayerNormConfig
    norm_first: bool = True
    output_norms: bool = False
    dropout: Fraction = 0.0

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        widths = {name: getattr(self, name).d_model for name in ("attention", "mlp", "norm")}
        if len(set(widths.values())) > 1:
            raise ValueError(f"the parts should have one d_model, but have {widths}.")
        return self

    def init(self, key: Array) -> TransformerBlock:
        """Return the block, with weights drawn from `key`."""
        attention_key, mlp_key = split_key(key, 2)
        return TransformerBlock(
            self.norm.init(),
            self.attention.init(attention_key),
            self.norm.init(),
            self.mlp.init(mlp_key),
            norm_first=self.norm_first,
            dropout=Dropout(self.dropout),
            mlp_dropout=Dropout(self.dropout),
            attention_output_norm=self.norm.init() if self.output_norms else None,
            mlp_output_norm=self.norm.init() if self.output_norms else None,
        )
