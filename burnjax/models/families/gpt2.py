"""A language model with GPT-2's architecture."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from pydantic import PositiveInt

from burnjax import nn
from burnjax.core import Module
from burnjax.core.scope import split_key
from burnjax.models import generation
from burnjax.models.layers import TokenEmbedding, TokenModelConfig


class Gpt(Module):
    """Maps `[batch, steps]` tokens to the `[batch, steps, vocab_size]` logits of each next one.

    The head is tied to the token embedding. Train it with `train.language_modelling`.
    """

    embedding: TokenEmbedding
    encoder: nn.TransformerEncoder
    norm: nn.LayerNorm
    head: nn.Linear

    def features(self, tokens: Array) -> Array:
        """Return what the head reads, as `[batch, steps, d_model]`."""
        return self.norm(self.encoder(self.embedding(tokens), is_causal=True))

    def forward(self, tokens: Array) -> Array:
        return self.head(self.features(tokens))

    def init_cache(self, batch: int, length: int) -> Any:
        """Return an empty cache for `decode`, with room for `length` tokens."""
        return self.encoder.init_cache(batch, length)

    def decode(self, tokens: Array, cache: Any) -> tuple[Array, Any]:
        """Return the logits for tokens that follow those in the cache, and the new cache."""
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
        """Return `[batch, length]` tokens followed by `steps` more, drawn without dropout.

        A `temperature` of 0 takes the likeliest token, and needs no `key`. `top_k` keeps that many
        tokens, and then `top_p` the fewest that hold that share of the probability. Past
        `max_length`, the model goes on from the latest half of its context.
        """
        sampler = generation.Sampler.checked(key, temperature, top_k, top_p)
        return generation.generate(self.valid(), prompt, steps, sampler, self.embedding.max_length)


class GptConfig(TokenModelConfig):
    """The defaults are those of GPT-2 small. `d_ff` defaults to four times `d_model`."""

    vocab_size: PositiveInt = 50257
    max_length: PositiveInt = 1024
    d_model: PositiveInt = 768
    n_heads: PositiveInt = 12
    n_layers: PositiveInt = 12

    def init(self, key: Array) -> Gpt:
        embedding_key, encoder_key = split_key(key, 2)
        embedding = self._embedding(embedding_key)
        encoder = self._encoder().replace(activation="gelu_approximate").init(encoder_key)
        # GPT-2 has no dropout inside its feed-forward layers.
        layers = [
            layer.replace(pwff=layer.pwff.replace(dropout=nn.Dropout(0.0)))
            for layer in encoder.map(self._rescaled).layers
        ]
        head = nn.Linear(embedding.token.weight, layout="col")
        norm = nn.LayerNormConfig(self.d_model).init()
        return Gpt(embedding, nn.TransformerEncoder(layers), norm, head)

    def _rescaled(self, id: str, array: Array) -> Array:
        if id.endswith(("output.weight", "linear_outer.weight")):
            return array / math.sqrt(2 * self.n_layers)  # So the residual sum starts no larger.
        return jnp.zeros_like(array) if id.endswith("bias") else array
