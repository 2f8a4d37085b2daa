"""Choosing the next token: greedy decoding, or sampling with top-k, top-p and a penalty."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import integer, scalar
from burnjax.core.dtypes import upcast
from burnjax.core.scope import check_key


class Sampler(struct.PyTreeNode):
    """Without a key, it takes the likeliest token. Without `top_p`, it need not sort."""

    key: Array | None
    temperature: ArrayLike
    top_p: ArrayLike | None
    top_k: int | None = struct.field(pytree_node=False)
    repetition_penalty: ArrayLike | None

    @classmethod
    def checked(
        cls,
        key: Array | None,
        temperature: float,
        top_k: int | None,
        top_p: float,
        repetition_penalty: float = 1.0,
    ) -> Self:
        scale = scalar("generate", "temperature", temperature, 0)
        mass = scalar("generate", "top_p", top_p, 0, 1)
        if isinstance(scale, float) and scale == 0:
            key = None
        else:
            check_key(key, "generate with a temperature above 0")
        top_k = None if top_k is None else integer("generate", "top_k", top_k, minimum=1)
        penalty = scalar("generate", "repetition_penalty", repetition_penalty, math.ulp(0))
        return cls(key, scale, _unless_one(mass), top_k, _unless_one(penalty))

    def penalized(self, logits: Array, is_seen: Array | None) -> Array:
        if (penalty := self.repetition_penalty) is None or is_seen is None:
            return logits
        return jnp.where(is_seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def draw(self, logits: Array, position: Array) -> Array:
        """Choose a token for each row. A row whose logits hold a NaN gets -1."""
        if self.key is None:
            tokens = logits.argmax(1)
        else:
            scores = upcast(logits) - logits.max(1, keepdims=True)
            scores = self._truncated(scores / jnp.maximum(self.temperature, 1e-30))
            tokens = jax.random.categorical(jax.random.fold_in(self.key, position), scores)
        return jnp.where(jnp.isnan(logits).any(1), -1, tokens).astype(jnp.int32)

    def _truncated(self, scores: Array) -> Array:
        if self.top_k is None and self.top_p is None:
            return scores
        best, tokens = lax.top_k(scores, min(self.top_k or scores.shape[1], scores.shape[1]))
        if self.top_p is not None:
            probs = jax.nn.softmax(best)
            is_outside = (probs.cumsum(1) - probs >= self.top_p).at[:, 0].set(False)
            best = jnp.where(is_outside, -jnp.inf, best)
        return jnp.put_along_axis(jnp.full_like(scores, -jnp.inf), tokens, best, 1, inplace=False)


def _unless_one(x: ArrayLike) -> ArrayLike | None:
    return None if isinstance(x, float) and x == 1 else x
