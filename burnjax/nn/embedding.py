"""The embedding layer."""

from jax import Array
from pydantic import PositiveInt

from burnjax import ops
from burnjax.core import Config, Module, Param
from burnjax.nn.initializers import Fans, Initializer, Normal, weight_and_bias


class Embedding(Module):
    """Maps integer tokens `[...]` to `[..., d_model]`. The weight is `[n_embedding, d_model]`."""

    weight: Param

    def forward(self, tokens: Array) -> Array:
        return ops.embedding(self.weight.value, tokens)


class EmbeddingConfig(Config):
    n_embedding: PositiveInt
    d_model: PositiveInt
    initializer: Initializer = Normal(0.0, 1.0)

    def init(self, key: Array) -> Embedding:
        shape = (self.n_embedding, self.d_model)
        weight, _ = weight_and_bias(self.initializer, key, shape, None, Fans(*shape[::-1]))
        return Embedding(weight)
