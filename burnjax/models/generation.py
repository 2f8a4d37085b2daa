"""Text generation: greedy decoding and sampling, one token at a time, with a KV cache."""

import functools
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax import nn
from burnjax._utils.checks import integer, operand, scalar
from burnjax.core.dtypes import upcast
from burnjax.core.scope import check_key
from burnjax.nn._internal import require

Cache = TypeVar("Cache")


class LanguageModel(Protocol[Cache]):
    """What `generate` needs of a model. The model and its KV cache are pytrees."""

    @property
    def head(self) -> nn.Linear:
        """The layer that makes the logits."""

    def init_cache(self, batch: int, length: int) -> Cache:
        """Return an empty cache for `length` tokens."""

    def decode(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Return the logits of the `[batch, steps]` tokens that come next, and the new cache."""


class Sampler(struct.PyTreeNode):
    """Without a key, it takes the likeliest token. Without `top_p`, it need not sort."""

    key: Array | None
    temperature: ArrayLike
    top_p: ArrayLike | None
    top_k: int | None = struct.field(pytree_node=False)

    @classmethod
    def checked(
        cls, key: Array | None, temperature: float, top_k: int | None, top_p: float
    ) -> Self:
        scale = scalar("generate", "temperature", temperature, 0)
        mass = scalar("generate", "top_p", top_p, 0, 1)
        if isinstance(scale, float) and scale == 0:
            key = None
        else:
            check_key(key, "generate with a temperature above 0")
        top_k = None if top_k is None else integer("generate", "top_k", top_k, minimum=1)
        return cls(key, scale, None if isinstance(mass, float) and mass == 1 else mass, top_k)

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


def generate(
    model: LanguageModel[Cache], prompt: ArrayLike, steps: int, sampler: Sampler, context: int
) -> Array:
    tokens, vocab_size = operand("generate", prompt, ("int",), "prompt"), model.head.matrix.shape[1]
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise ValueError(
            f"generate got a prompt of shape {tokens.shape}, but expected (batch, length) with at "
            "least one token. For one prompt, pass [tokens]."
        )
    tokens = tokens.astype(jnp.int32)
    is_known = (tokens >= 0) & (tokens < vocab_size)
    require("generate", "the prompt", tokens, is_known, f"tokens from 0 to {vocab_size - 1}")
    end, kept = tokens.shape[1] + integer("generate", "steps", steps, minimum=0), context
    while (length := tokens.shape[1]) < end:
        window = tokens[:, -kept:]
        room = context + 1 - window.shape[1]
        # A longer run keeps its cache at full size, so that each later window reuses the program.
        count = min(end - length, room) if kept == context else room
        new = _continue(model, window, sampler, length, count)[:, : end - length]
        tokens, kept = jnp.concatenate([tokens, new], 1), (context + 1) // 2
    if not isinstance(tokens, Tracer) and (tokens < 0).any():
        raise ValueError("generate got NaN logits from the model. Check its weights.")
    return tokens


@functools.partial(jax.jit, static_argnames="steps")
def _continue(
    model: LanguageModel[Cache], prompt: Array, sampler: Sampler, first: Array, steps: int
) -> Array:
    """One program reads the prompt and draws every token."""
    cache = model.init_cache(len(prompt), prompt.shape[1] + steps - 1)
    if prompt.shape[1] > 1:
        _, cache = model.decode(prompt[:, :-1], cache)  # XLA drops the unused logits.

    def step(carry: tuple[Array, Cache], position: Array) -> tuple[tuple[Array, Cache], Array]:
        logits, cache = model.decode(carry[0][:, None], carry[1])
        token = sampler.draw(logits[:, 0], position)
        return (token, cache), token

    return lax.scan(step, (prompt[:, -1], cache), first + jnp.arange(steps))[1].T
