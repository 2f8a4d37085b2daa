"""Embedding layer."""

from typing import ClassVar

from jax import Array
from pydantic import PositiveInt

from burnjax.core import Config, Module, Param
from burnjax.core.layouts import Layout
from burnjax.nn.initializers import Fans, Initializer, Normal, weight_and_bias
from burnjax.nn.parametrization import rows


class Embedding(Module):
    """A lookup table: `weight[tokens]`. Maps integers `[...]` to `[..., d_model]`.

    Attributes:
        weight: `[n_embedding, d_model]`.

    >>> layer = nn.EmbeddingConfig(4, 3).init(key)
    >>> layer(jnp.array([[0, 3]])).shape
    (1, 2, 3)
    """

    weight: Param

    _layouts: ClassVar = {"weight": Layout(2)}

    def forward(self, tokens: Array) -> Array:
        return rows(self.weight, tokens)


class EmbeddingConfig(Config):
    """Builds an `Embedding`.

    Attributes:
        n_embedding: The size of the vocabulary. PyTorch's `num_embeddings`.
        d_model: The size of each vector. PyTorch's `embedding_dim`.
        initializer: How the table is drawn.
    """

    n_embedding: PositiveInt
    d_model: PositiveInt
    initializer: Initializer = Normal(0.0, 1.0)

    def init(self, key: Array) -> Embedding:
        """Return the layer, with a table drawn from `key`."""
        shape = (self.n_embedding, self.d_model)
        weight, _ = weight_and_bias(self.initializer, key, shape, None, Fans(*shape[::-1]))
        return Embedding(weight)
