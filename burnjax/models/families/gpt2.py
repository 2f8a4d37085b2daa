"""GPT-2."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from pydantic import PositiveInt

from burnjax import nn
from burnjax.core import Module, Param
from burnjax.core.scope import split_key
from burnjax.models import generation
from burnjax.models.layers import SMALL_NORMAL, TokenEmbedding, TokenModelConfig
from burnjax.nn._internal import KeyValueCache


class Gpt(Module):
    """A decoder-only language model with GPT-2's architecture.

    Maps `[batch, steps]` tokens to `[batch, steps, vocab_size]`: at each step, the logits of the
    next token. Train it with `train.language_modelling`.

    Attributes:
        embedding: The sum of a token embedding and a learned position embedding.
        encoder: The pre-norm layers, which run with a causal mask.
        norm: Follows the last of them.
        head: Makes the logits. Its weight is the token embedding's (weight tying).

    >>> config = models.GptConfig(vocab_size=4, max_length=4, d_model=4, n_heads=2, n_layers=1)
    >>> gpt = config.init(key)
    >>> gpt.head.weight is gpt.embedding.token.weight
    True
    >>> gpt.generate([[1]], 3, key=key, top_k=2).shape
    (1, 4)
    """

    embedding: TokenEmbedding
    encoder: nn.TransformerEncoder
    norm: nn.LayerNorm
    head: nn.Linear

    def features(self, tokens: Array) -> Array:
        """Return the final hidden states, `[batch, steps, d_model]`, which the head reads."""
        return self.norm(self.encoder(self.embedding(tokens), is_causal=True))

    def forward(self, tokens: Array) -> Array:
        return self.head(self.features(tokens))

    def init_cache(self, batch: int, length: int) -> tuple[KeyValueCache, ...]:
        """Return an empty KV cache for `decode`, for `batch` rows of up to `length` tokens."""
        return self.encoder.init_cache(batch, length)

    def decode(
        self, tokens: Array, cache: tuple[KeyValueCache, ...]
    ) -> tuple[Array, tuple[KeyValueCache, ...]]:
        """Run on `[batch, steps]` new tokens, which follow those in the KV cache.

        Returns:
            Their `[batch, steps, vocab_size]` logits, and the cache with these tokens added.
        """
        x, cache = self.encoder.decode(self.embedding(tokens, cache[0].position), cache)
        return self.head(self.norm(x)), cache

    def generate(
        self,
        prompt: ArrayLike,
        steps: int,
        *,
        key: Array | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Array:
        """Continue each prompt, with a KV cache and without dropout.

        When the context is full, at `max_length`, the model goes on from the latest half of it.

        Args:
            prompt: `[batch, length]` tokens, without padding.
            steps: The number of new tokens.
            key: The random key to sample with.
            temperature: Divides the logits. 0 is greedy decoding, which needs no `key`.
            top_k: Sample from only this many of the likeliest tokens.
            top_p: Nucleus sampling, after `top_k`: keep the fewest tokens whose probabilities add
                up to at least this.

        Returns:
            `[batch, length + steps]` tokens: the prompt, and what follows it.
        """
        sampler = generation.Sampler.checked(key, temperature, top_k, top_p)
        return generation.generate(self.valid(), prompt, steps, sampler, self.embedding.max_length)


class GptConfig(TokenModelConfig):
    """GPT-2's architecture. The defaults are those of GPT-2 small."""

    vocab_size: PositiveInt = 50257
    max_length: PositiveInt = 1024
    d_model: PositiveInt = 768
    n_heads: PositiveInt = 12
    n_layers: PositiveInt = 12

    def init(self, key: Array) -> Gpt:
        """Return a `Gpt`, with weights drawn from `key`.

        Embeddings and matrices are normal with a standard deviation of 0.02, which is divided by
        `sqrt(2 * n_layers)` in the projections that add to the residual stream. Biases start at 0.
        """
        embedding_key, layers_key = split_key(key, 2)
        embedding = self._embedding(embedding_key)
        layers = [self._layer(key) for key in split_key(layers_key, self.n_layers)]
        head = nn.Linear(embedding.token.weight, layout="col")
        norm = nn.LayerNormConfig(self.d_model).init()
        return Gpt(embedding, nn.TransformerEncoder(layers), norm, head)

    def _layer(self, key: Array) -> nn.TransformerEncoderLayer:
        mlp_keys, attention_keys = map(split_key, split_key(key, 2), (2, 4))
        d_model, norm = self.d_model, nn.LayerNormConfig(self.d_model)
        # Two projections a layer add to the residual stream, whose variance should not grow.
        residual = math.sqrt(2 * self.n_layers)
        attention = nn.MultiHeadAttention(
            query=_linear(attention_keys[0], d_model, d_model),
            key=_linear(attention_keys[1], d_model, d_model),
            value=_linear(attention_keys[2], d_model, d_model),
            output=_linear(attention_keys[3], d_model, d_model, divisor=residual),
            dropout=nn.Dropout(self.dropout),
            n_heads=self.n_heads,
            quiet_softmax=False,
        )
        mlp = nn.PositionWiseFeedForward(
            linear_inner=_linear(mlp_keys[0], d_model, self._d_ff),
            linear_outer=_linear(mlp_keys[1], self._d_ff, d_model, divisor=residual),
            dropout=nn.Dropout(0.0),  # GPT-2 has none here.
            activation=nn.Gelu(approximate=True),
        )
        return nn.TransformerEncoderLayer(
            attention, mlp, norm.init(), norm.init(), nn.Dropout(self.dropout), norm_first=True
        )


def _linear(key: Array, d_input: int, d_output: int, divisor: float = 1) -> nn.Linear:
    """Weights from `N(0, 0.02²)`, divided by `divisor`, and a bias of zeros."""
    drawn = nn.LinearConfig(d_input, d_output, bias=False, initializer=SMALL_NORMAL).init(key)
    return nn.Linear(Param(drawn.matrix / divisor), Param(jnp.zeros(d_output, jnp.float32)))
