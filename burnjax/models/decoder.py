"""Decoder: a decoder-only Transformer, built from a config for each block."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from jax import Array
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from burnjax import nn
from burnjax.core import Module
from burnjax.core.config import FractionBelowOne
from burnjax.models.embedder import Embedder, EmbedderConfig
from burnjax.models.generation import TextGenerator
from burnjax.models.generation_config import GenerationConfig
from burnjax.models.heads import (
    DecoderPooler,
    HeadConfig,
    check_not_packed,
    decoder_classifier,
    embedded,
    normal_embedding,
    normal_linear,
)
from burnjax.models.layers import check_token, checked_tokens, keys_from, positions_of
from burnjax.models.origin import PretrainedModel
from burnjax.nn._internal import decode_blocks, position_ids

Cache = tuple[nn.KVCache | nn.DeltaNetCache, ...]


class BaseDecoder(TextGenerator, PretrainedModel):
    """All decoders' implementation. Each has a `norm`, a `pooler` and a `head`."""

    @abc.abstractmethod
    def input_embeddings(self, tokens: Array, positions: Array) -> Array:
        """Return the first block's input, `[batch, steps, d_model]`.

        Training and decoding both call this, so it is the method to override for another embedding.
        `positions` broadcast to `[batch, steps]`, and follow padding, packing and the KV cache.
        """

    @property
    @abc.abstractmethod
    def _blocks(self) -> Sequence[Any]: ...

    def _through_blocks(self, x: Array, mask_pad: Array | None, segment_ids: Array | None) -> Array:
        for block in self._blocks:
            x = block(x, mask_pad=mask_pad, segment_ids=segment_ids)
        return x

    def features(
        self: Any, tokens: Array, *, mask_pad: Array | None = None, segment_ids: Array | None = None
    ) -> Array:
        """Return the final hidden states, `[batch, steps, d_model]`, which the head reads."""
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        x = self.input_embeddings(tokens, positions_of(tokens, mask_pad, segment_ids))
        hidden: Array = self.norm(self._through_blocks(x, mask_pad, segment_ids))
        return hidden

    def forward(
        self: Any, tokens: Array, *, mask_pad: Array | None = None, segment_ids: Array | None = None
    ) -> Array:
        """Return the head's logits, or without a head the hidden states.

        Args:
            tokens: `[batch, steps]`.
            mask_pad: `[batch, steps]`, true at padding, on either side.
            segment_ids: `[batch, steps]`, for packed documents. Each run of equal ids gives what
                it would in a row of its own.
        """
        x: Array = self.features(tokens, mask_pad=mask_pad, segment_ids=segment_ids)
        if self.pooler is not None:
            check_not_packed(segment_ids if self.pooler.takes_last else None)
            x = self.pooler(x, tokens, mask_pad)
        return x if self.head is None else self.head(x)

    def init_cache(self, batch: int, length: int) -> Cache:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` tokens."""
        return tuple(block.init_cache(batch, length) for block in self._blocks)

    def decode(
        self: Any, tokens: Array, cache: Cache, *, mask_pad: Array | None = None
    ) -> tuple[Array, Cache]:
        """Run on `[batch, steps]` new tokens, which follow those in the KV cache.

        Padding takes no position, and no room in the cache.

        Returns:
            Their `[batch, steps, vocab_size]` logits, and the cache with these tokens added.
        """
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        positions = position_ids.after(cache[0], tokens, mask_pad).clip(0)
        x = self.input_embeddings(tokens, positions)
        x, cache = decode_blocks(self._blocks, x, cache, mask_pad=mask_pad)
        return self.norm(x) if self.head is None else self.head(self.norm(x)), cache


class Decoder(BaseDecoder, Embedder):
    """A decoder-only Transformer over `[batch, steps]` tokens.

    It returns its head's logits: `[batch, steps, vocab_size]` for the next tokens, `[batch,
    d_output]` for sequence classification, and `[batch, steps, d_output]` for token classification.
    Without a head it returns the hidden states. Train it with `train.language_modelling`.

    Attributes:
        embedding: The tokens' embeddings.
        blocks: The layers, whose attention is causal.
        norm: Follows the last of them.
        pooler: For a classifier. A sequence's is read at its last token that is no padding.
        head: Makes the logits, or is None.
        config: What built the model.

    >>> attention = nn.AttentionConfig(4, 2, is_causal=True, rope=nn.RopeConfig(2))
    >>> block = nn.TransformerBlockConfig(attention, nn.GatedMlpConfig(4, 8), nn.RmsNormConfig(4))
    >>> decoder = models.DecoderConfig(8, [block]).init(key)
    >>> decoder.generate([[1, 2]], 3, temperature=0).shape
    (1, 5)
    """

    embedding: nn.Embedding
    blocks: list[nn.TransformerBlock]
    norm: Module
    pooler: DecoderPooler | None
    head: nn.Linear | None
    config: "BaseDecoderConfig"

    tp_plan: ClassVar[Mapping[str, str]] = {"embedding": "rowwise", "head": "colwise"}

    def input_embeddings(self, tokens: Array, positions: Array) -> Array:
        return embedded(self.embedding, tokens, self.config.pad_token)

    @property
    def _blocks(self) -> Sequence[Any]:
        return self.blocks


class BaseDecoderConfig(EmbedderConfig, HeadConfig):
    """What the configs of a `Decoder` share.

    Attributes:
        vocab_size: The number of different tokens.
        head: What the model returns.
        tie_embeddings: Whether the language-modelling head shares the embedding's weight.
        classifier_dropout: The dropout probability before a token classifier.
        pad_token: The token that pads a sequence. Only a tied head trains its embedding.
        stop_tokens: Those that end a text in `generate`.
        generation: The other defaults of `generate`. Without them, it samples.
    """

    model_class: ClassVar[type[Decoder]] = Decoder

    vocab_size: PositiveInt
    head: Literal["none", "causal_lm", "sequence_classification", "token_classification"] = (
        "causal_lm"
    )
    tie_embeddings: bool = True
    classifier_dropout: FractionBelowOne = 0.1
    pad_token: NonNegativeInt | None = None
    stop_tokens: tuple[int, ...] = ()
    generation: GenerationConfig | None = None

    @model_validator(mode="after")
    def _check_pad_token(self) -> Self:
        check_token("pad_token", self.pad_token, self.vocab_size)
        return self

    @abc.abstractmethod
    def _block_configs(self) -> Sequence[nn.TransformerBlockConfig]: ...

    def init(self, key: Array) -> Decoder:
        """Return the model, with weights drawn from `key`. Its class is `model_class`."""
        keys, configs, pooler, head = keys_from(key), self._block_configs(), None, None
        norm = configs[-1].norm
        head_key, embedding = (
            next(keys),
            normal_embedding(next(keys), self.vocab_size, norm.d_model),
        )
        blocks = [config.init(next(keys)) for config in configs]
        if self._classifies:
            head, pooler = decoder_classifier(
                self, head_key, norm.d_model, self.classifier_dropout, self.pad_token
            )
        elif self.head == "causal_lm" and self.tie_embeddings:
            head = nn.Linear(embedding.weight, layout="col")
        elif self.head == "causal_lm":
            head = normal_linear(head_key, norm.d_model, self.vocab_size, bias=False)
        parts = embedding, blocks, norm.init(), pooler, head, self
        return self.model_class(*parts, pooling=self._pooling(next(keys), norm.d_model))


def check_rope_beside_linear_attention(blocks: Sequence[nn.TransformerBlockConfig]) -> None:
    """`generate` would read a prompt's last token twice, and a state cannot go back by one."""
    mixers = [block.attention for block in blocks]
    ropes = (x.rope.init() for x in mixers if isinstance(x, nn.AttentionConfig) and x.rope)
    if any(isinstance(x, nn.GatedDeltaNetConfig) for x in mixers) and any(
        rope._depends_on_length for rope in ropes
    ):
        raise ValueError(
            "rope_scaling depends on the text's length, which a model with linear attention "
            "cannot follow in decoding. Use the kind 'yarn'."
        )


class DecoderConfig(BaseDecoderConfig):
    """Builds a `Decoder`, in which each layer may differ from the others.

    Attributes:
        blocks: A config for each layer. The final norm is like those of the last.
    """

    blocks: tuple[nn.TransformerBlockConfig, ...] = Field(min_length=1, kw_only=True)

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        for number, block in enumerate(self.blocks):
            if not getattr(block.attention, "is_causal", True):
                raise ValueError(
                    f"the attention of block {number} would see later tokens. Give it "
                    "is_causal=True."
                )
        check_rope_beside_linear_attention(self.blocks)
        if len(widths := {block.norm.d_model for block in self.blocks}) > 1:
            raise ValueError(f"the blocks should have one d_model, but have {sorted(widths)}.")
        return self

    def _block_configs(self) -> Sequence[nn.TransformerBlockConfig]:
        return self.blocks
