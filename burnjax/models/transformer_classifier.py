"""Transformer classifier."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from burnjax import nn, ops
from burnjax.core import Module
from burnjax.core.scope import split_key
from burnjax.models.layers import (
    SMALL_NORMAL,
    TokenEmbedding,
    TokenModelConfig,
    check_token,
    checked_tokens,
)


class TransformerClassifier(Module):
    """A Transformer encoder from `[batch, steps]` tokens to `[batch, d_output]`.

    Attention and pooling leave out `pad_token`, so padding at the end changes nothing.

    Attributes:
        embedding: The sum of a token embedding and a learned position embedding.
        encoder: The pre-norm layers.
        norm: Follows the last of them.
        head: Reads the mean over the tokens.
    """

    embedding: TokenEmbedding
    encoder: nn.TransformerEncoder
    norm: nn.LayerNorm
    head: nn.Linear
    pad_token: int | None

    def forward(self, tokens: Array, *, mask_pad: Array | None = None) -> Array:
        """Return the outputs. `mask_pad`, `[batch, steps]`, is true at any further padding."""
        tokens, mask_pad = checked_tokens(tokens, mask_pad)
        x = self.embedding(tokens)
        is_padding = jnp.asarray(tokens, int) == (-1 if self.pad_token is None else self.pad_token)
        is_padding |= False if mask_pad is None else mask_pad
        is_masked = self.pad_token is not None or mask_pad is not None
        x = self.norm(self.encoder(x, mask_pad=is_padding if is_masked else None))
        total = ops.mask_fill(x, is_padding[..., None], 0).sum(1)
        return self.head(total / jnp.maximum((~is_padding).sum(1, keepdims=True), 1))


class TransformerClassifierConfig(TokenModelConfig):
    """A pre-norm Transformer encoder, with mean pooling over the tokens and a linear head.

    Attributes:
        d_output: The number of outputs: classes, or values to predict.
        pad_token: The token that pads a sequence, which attention and pooling leave out.
    """

    d_output: PositiveInt = Field(kw_only=True)
    pad_token: NonNegativeInt | None = 0

    @model_validator(mode="after")
    def _check_pad_token(self) -> Self:
        check_token("pad_token", self.pad_token, self.vocab_size)
        return self

    def init(self, key: Array) -> TransformerClassifier:
        """Return a `TransformerClassifier`, with weights drawn from `key`."""
        embedding_key, encoder_key, head_key = split_key(key, 3)
        sizes = self.d_model, self._d_ff, self.n_heads, self.n_layers
        encoder = nn.TransformerEncoderConfig(
            *sizes, dropout=self.dropout, norm_first=True, initializer=SMALL_NORMAL
        )
        return TransformerClassifier(
            self._embedding(embedding_key),
            encoder.init(encoder_key),
            nn.LayerNormConfig(self.d_model).init(),
            nn.LinearConfig(self.d_model, self.d_output).init(head_key),
            self.pad_token,
        )
