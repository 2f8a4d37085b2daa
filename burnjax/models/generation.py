"""Drawing tokens from a language model, one at a time, through its cache."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from burnjax._utils.checks import integer, operand, scalar
from burnjax.core.dtypes import upcast
from burnjax.core.scope import check_key
from burnjax.nn.checks import require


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
        heat = scalar("generate", "temperature", temperature, 0)
        share = scalar("generate", "top_p", top_p, 0, 1)
        if isinstance(heat, float) and heat == 0:
            key = None
        else:
            check_key(key, "generate with a temperature above 0")
        top_k = None if top_k is None else integer("generate", "top_k", top_k, minimum=1)
        return cls(key, heat, None if isinstance(share, float) and share == 1 else share, top_k)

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
            is_surplus = (probs.cumsum(1) - probs >= self.top_p).at[:, 0].set(False)
            best = jnp.where(is_surplus, -jnp.inf, best)
        return jnp.put_along_axis(jnp.full_like(scores, -jnp.inf), tokens, best, 1, inplace=False)


def generate(model: Any, prompt: ArrayLike, steps: int, sampler: Sampler, context: int) -> Array:
    tokens, vocabulary = operand("generate", prompt, ("int",), "prompt"), model.head.matrix.shape[1]
    if tokens.ndim != 2 or 0 in tokens.shape:
        raise ValueError(
            f"generate got a prompt of shape {tokens.shape}, but expected (batch, length) with at "
            "least one token. For one prompt, pass [tokens]."
        )
    tokens = tokens.astype(jnp.int32)
    is_known = (tokens >= 0) & (tokens < vocabulary)
    require("generate", "the prompt", tokens, is_known, f"tokens from 0 to {vocabulary - 1}")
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
def _continue(model: Any, prompt: Array, sampler: Sampler, first: Array, steps: int) -> Array:
    """One program reads the prompt and draws every token."""
    cache = model.init_cache(len(prompt), prompt.shape[1] + steps - 1)
    if prompt.shape[1] > 1:
        _, cache = model.decode(prompt[:, :-1], cache)  # XLA drops the unused logits.

    def step(carry: tuple[Array, Any], position: Array) -> tuple[tuple[Array, Any], Array]:
        logits, cache = model.decode(carry[0][:, None], carry[1])
        token = sampler.draw(logits[:, 0], position)
        return (token, cache), token

    return lax.scan(step, (prompt[:, -1], cache), first + jnp.arange(steps))[1].T
