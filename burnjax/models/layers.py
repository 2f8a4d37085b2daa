"""The layers and options that several models share."""

import math
from collections.abc import Iterator
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import PositiveInt, model_validator

from burnjax import nn, ops
from burnjax._utils.checks import check_rank, operand, require
from burnjax.core import Config, Module
from burnjax.core.config import FractionBelowOne
from burnjax.core.dtypes import describe
from burnjax.core.param import shape_of
from burnjax.core.scope import check_key, split_key
from burnjax.nn._internal import check_divides, check_room, position_ids

SMALL_NORMAL = nn.Normal(0.0, 0.02)


def checked_tokens(tokens: Array, mask_pad: Array | None) -> tuple[Array, Array | None]:
    tokens = operand("The model", tokens, ("int",), "tokens")
    check_rank("The model", "tokens", tokens, "batch", "steps")
    if mask_pad is not None:
        check_mask_pad("The model", mask_pad := operand("The model", mask_pad), tokens.shape)
    return tokens, mask_pad


def check_mask_pad(caller: str, mask_pad: Any, shape: tuple[int, ...]) -> None:
    if mask_pad.dtype != bool or mask_pad.shape != shape:
        raise ValueError(
            f"{caller} got mask_pad of {describe(mask_pad)}, but expected bool{list(shape)}, "
            "true at padding. For an attention_mask of transformers, pass `attention_mask == 0`."
        )


def check_token(name: str, token: int | None, vocab_size: int) -> None:
    if token is not None and token >= vocab_size:
        raise ValueError(f"{name} is {token}, but should be below vocab_size, {vocab_size}.")


def positions_of(tokens: Array, mask_pad: Array | None, segment_ids: Array | None) -> Array:
    """Count from the first real token of each row or document, so left padding changes nothing."""
    if segment_ids is not None:
        return position_ids.in_segments(tokens.shape, segment_ids, mask_pad).at
    steps = jnp.arange(tokens.shape[1])[None]
    return steps if mask_pad is None else (steps - mask_pad.argmin(1)[:, None]).clip(0)


class TokenEmbedding(Module):
    """Maps `[batch, steps]` tokens to the sum of their own embedding and their position's."""

    token: nn.Embedding
    position: nn.Embedding
    dropout: nn.Dropout

    @property
    def max_length(self) -> int:
        return shape_of(self.position.weight)[0]

    def check_room(self, steps: int) -> None:
        check_room(
            "The model", 0, steps, self.max_length, "Shorten the input, or raise max_length."
        )

    def forward(self, tokens: Array, *, positions: Array | None = None) -> Array:
        """By default, `positions` count from 0."""
        tokens = checked_tokens(tokens, None)[0]
        if positions is None:
            self.check_room(tokens.shape[1])
            positions = jnp.arange(tokens.shape[1])
        limit = f"below max_length, which is {self.max_length}"
        require("The model", "its positions", positions, positions < self.max_length, limit)
        return self.dropout(ops.add(self.token(tokens), self.position(positions)))


class TokenModelConfig(Config):
    """What the Transformers over tokens share.

    Attributes:
        vocab_size: The number of different tokens.
        max_length: The context length: the maximum number of tokens in a sequence.
        d_model: The size of the embeddings and of the hidden states.
        d_ff: The hidden size of each feed-forward layer. By default, four times `d_model`.
        n_heads: The number of attention heads. It must divide `d_model`.
        n_layers: The number of Transformer layers.
        dropout: The dropout probability, on the embeddings and in each layer.
    """

    vocab_size: PositiveInt
    max_length: PositiveInt = 256
    d_model: PositiveInt = 128
    d_ff: PositiveInt | None = None
    n_heads: PositiveInt = 4
    n_layers: PositiveInt = 2
    dropout: FractionBelowOne = 0.1

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        return self

    @property
    def _d_ff(self) -> int:
        return self.d_ff or 4 * self.d_model

    def _embedding(self, key: Array) -> TokenEmbedding:
        token, position = (
            nn.EmbeddingConfig(count, self.d_model, initializer=SMALL_NORMAL).init(key)
            for count, key in zip(
                (self.vocab_size, self.max_length), split_key(key, 2), strict=True
            )
        )
        return TokenEmbedding(token, position, nn.DropoutConfig(self.dropout).init())


_MIN_IMAGENET_SIDE = 64


def keys_from(key: Array) -> Iterator[Array]:
    check_key(key, "init")
    while True:
        key, fresh = jax.random.split(key)
        yield fresh


class ConvNorm(Module):
    conv: nn.Conv2d
    norm: nn.BatchNorm

    def forward(self, x: Array) -> Array:
        return self.norm(self.conv(x))


def conv_norm(
    key: Array, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> ConvNorm:
    conv = nn.Conv2dConfig(
        (inputs, outputs),
        (size, size),
        stride=(stride, stride),
        padding=size // 2,
        groups=groups,
        bias=False,  # BatchNorm would subtract it again.
        initializer=nn.KaimingNormal(math.sqrt(2), fan_out_only=True),
    )
    return ConvNorm(conv.init(key), nn.BatchNormConfig(outputs).init())


def global_average(x: Array) -> Array:
    return ops.flatten(ops.adaptive_avg_pool2d(x, 1), 1)


class ImageModelConfig(Config):
    """What ResNet and MobileNet share. Each says what its two stems are.

    Attributes:
        input_shape: `(channels, height, width)` of one image. The sides only choose the default
            `stem`.
        d_output: The number of outputs: classes, or values to predict.
    """

    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 224, 224)
    d_output: PositiveInt = 1000
    stem: Literal["imagenet", "small"] | None = None

    @property
    def _has_small_stem(self) -> bool:
        if self.stem is None:
            return min(self.input_shape[1:]) < _MIN_IMAGENET_SIDE
        return self.stem == "small"
