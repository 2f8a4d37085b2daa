"""Relative position bias: T5's."""

import math
from typing import Annotated, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import operand
from burnjax.core import Config, Module
from burnjax.nn.embedding import Embedding, EmbeddingConfig
from burnjax.nn.initializers import Initializer, Normal


class RelativePositionBias(Module):
    """A learned bias on each head's attention scores, by the distance from query to key, as in T5.

    Half the buckets hold one distance each. The others grow logarithmically up to `max_distance`.

    Attributes:
        table: `[n_buckets, n_heads]`.
        bidirectional: Whether the keys after a query have half the buckets.

    >>> bias = nn.RelativePositionBiasConfig(2).init(key)
    >>> bias(jnp.arange(3), jnp.arange(5)).shape
    (2, 3, 5)
    """

    table: Embedding
    n_buckets: int
    max_distance: int
    bidirectional: bool

    def forward(self, queries: Array, keys: Array) -> Array:
        """Positions `[..., queries]` and `[keys]` give `[..., heads, queries, keys]`."""
        queries, keys = (
            operand("RelativePositionBias", x, ("int",), "positions") for x in (queries, keys)
        )
        ahead = ops.sub(keys, queries[..., None]).clip(-self.max_distance, self.max_distance)
        by_distance = self.table(jnp.asarray(self._buckets()))
        return jnp.moveaxis(ops.embedding(by_distance, ahead + self.max_distance), -1, -3)

    def _buckets(self) -> np.ndarray:
        """Return that of each key from `max_distance` before a query to as far after it."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.n_buckets // 2 if self.bidirectional else self.n_buckets
        distance, exact = abs(ahead) if self.bidirectional else (-ahead).clip(0), count // 2
        # In float32, whose rounding decided the buckets with which T5 was trained.
        growth = np.log((distance.clip(exact) / exact).astype(np.float32))
        far = exact + (growth / math.log(self.max_distance / exact) * (count - exact)).astype(int)
        buckets = np.where(distance < exact, distance, far.clip(max=count - 1))
        return np.array(buckets + count * (self.bidirectional & (ahead > 0)), np.int32)


class RelativePositionBiasConfig(Config):
    """Builds a `RelativePositionBias`.

    Attributes:
        n_heads: The number of query heads.
        n_buckets: The number of ranges into which distances fall.
        max_distance: All longer distances share its bucket.
        bidirectional: Whether keys may come after a query, as in an encoder.
        initializer: How the table is drawn.
    """

    n_heads: PositiveInt
    n_buckets: Annotated[int, Field(ge=4)] = 32
    max_distance: PositiveInt = 128
    bidirectional: bool = True
    initializer: Initializer = Normal(0.0, 0.02)

    @model_validator(mode="after")
    def _check_distance(self) -> Self:
        if self.max_distance <= self.n_buckets // 2:
            raise ValueError(
                f"max_distance is {self.max_distance}, but should be above half of n_buckets, "
                f"which is {self.n_buckets}."
            )
        return self

    def init(self, key: Array) -> RelativePositionBias:
        """Return the layer, with a table drawn from `key`."""
        table = EmbeddingConfig(self.n_buckets, self.n_heads, initializer=self.initializer).init(
            key
        )
        return RelativePositionBias(table, self.n_buckets, self.max_distance, self.bidirectional)
