"""Beam search, with transformers' scores and its rules for stopping."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax import nn
from burnjax._utils.checks import integer, scalar
from burnjax.core.dtypes import upcast
from burnjax.models.generation_config import GenerationConfig

# Changes `[rows, vocab_size]` scores, given `[rows, room]` tokens of which a count is written.
LogitsProcessor = Callable[[Array, Array, Array], Array]

_BLOCK = 128


class _Beams(NamedTuple):
    tokens: Array  # [batch, beams, room]
    scores: Array  # [batch, beams], the best first. An empty place has -inf.

    def best(self, count: int) -> tuple["_Beams", Array]:
        scores, places = lax.top_k(self.scores, count)
        return _Beams(jnp.take_along_axis(self.tokens, places[..., None], 1), scores), places


class _Search(NamedTuple):
    length: Array  # Of each running beam.
    last: Array  # [batch * beams]
    cache: Any
    running: _Beams  # Scored by their log-probability.
    finished: _Beams  # Scored by that over `length ** length_penalty`.
    is_done: Array  # [batch]
    has_nan: Array  # [batch]


class BeamSearch(struct.PyTreeNode):
    num_beams: int = struct.field(pytree_node=False)
    early_stopping: bool | str = struct.field(pytree_node=False)
    length_penalty: ArrayLike

    @classmethod
    def checked(
        cls, num_beams: int, length_penalty: float | None, defaults: GenerationConfig
    ) -> Self | None:
        if integer("generate", "num_beams", num_beams, minimum=1) == 1:
            return None
        given = defaults.length_penalty if length_penalty is None else length_penalty
        power = scalar("generate", "length_penalty", given, -math.inf)
        return cls(int(num_beams), defaults.early_stopping, power)

    def run(
        self,
        model: Any,
        token: Array,
        cache: Any,
        stops: Array,
        steps: ArrayLike,
        room: int,
        process: LogitsProcessor,
    ) -> Array:
        """Return each row's best `[batch, room]` tokens after `token`, or -1 for NaN logits.

        A text has at most `steps` tokens, and its last fills the other columns.
        """
        batch, beams, columns = len(token), self.num_beams, jnp.arange(room)[None, None]

        def step(state: _Search) -> _Search:
            count = state.length + 1
            logits, cache = model.decode(state.last[:, None], state.cache)
            logits, written = upcast(logits[:, 0]), state.running.tokens
            log_probs = process(jax.nn.log_softmax(logits), written.reshape(-1, room), state.length)
            totals = log_probs.reshape(batch, beams, -1) + state.running.scores[..., None]
            # So many that `beams` go on even if each beam's best tokens all stop it.
            wanted = min(max(2, 1 + stops.size) * beams, totals[0].size)
            scores, places = _top_k(totals.reshape(batch, -1), wanted)
            parents, new = jnp.divmod(places, logits.shape[1])
            tokens = jnp.take_along_axis(written, parents[..., None], 1)
            tokens = jnp.where(columns >= state.length, new[..., None], tokens)
            ends = jnp.isin(new, stops) | (count >= steps)

            running, kept = _Beams(tokens, jnp.where(ends, -jnp.inf, scores)).best(beams)
            finishes = ends[:, :beams] & ~state.is_done[:, None]
            final = jnp.where(finishes, self._normalized(scores[:, :beams], count), -jnp.inf)
            both = zip(state.finished, (tokens[:, :beams], final), strict=True)
            finished = _Beams(*(jnp.concatenate(x, 1) for x in both)).best(beams)[0]

            rows = jnp.take_along_axis(parents, kept, 1) + beams * jnp.arange(batch)[:, None]
            has_nan = state.has_nan | jnp.isnan(logits).reshape(batch, -1).any(1) & ~state.is_done
            is_done = state.is_done | has_nan | self._is_done(running, finished, count, steps)
            last = running.tokens[..., -1].ravel()
            cache = _taken(cache, rows.ravel())
            return _Search(count, last, cache, running, finished, is_done, has_nan)

        empty = _Beams(jnp.zeros((batch, beams, room), jnp.int32), jnp.zeros((batch, beams)))
        empty = empty._replace(scores=jnp.full_like(empty.scores, -jnp.inf))
        first = empty._replace(scores=empty.scores.at[:, 0].set(0))  # All beams begin alike.
        last, cache = _taken((token.astype(jnp.int32), cache), jnp.arange(batch).repeat(beams))
        no = jnp.zeros(batch, bool)
        start = _Search(jnp.int32(0), last, cache, first, empty, no, no)
        end = lax.while_loop(lambda x: (x.length < steps) & ~x.is_done.all(), step, start)
        return jnp.where(end.has_nan[:, None], -1, end.finished.tokens[:, 0])

    def _normalized(self, log_probs: Array, length: ArrayLike) -> Array:
        return log_probs / jnp.asarray(length, log_probs.dtype) ** self.length_penalty

    def _is_done(self, running: _Beams, finished: _Beams, count: Array, steps: ArrayLike) -> Array:
        """Whether a row has all its texts, and no running beam promises to beat the worst."""
        worst, length = finished.scores[:, -1], count
        if self.early_stopping == "never":
            length = jnp.where(jnp.greater(self.length_penalty, 0), steps, count)
        is_beaten = self._normalized(running.scores[:, 0], length) <= worst
        return is_beaten | ((worst > -jnp.inf) & (self.early_stopping is True))


def _top_k(x: Array, count: int) -> tuple[Array, Array]:
    """Look only in the blocks with the highest maxima, since a CPU would sort the whole row."""
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(len(x), -1, _BLOCK)
    chosen = lax.top_k(blocks.max(2), min(count, blocks.shape[1]))[1]
    candidates = jnp.take_along_axis(blocks, chosen[..., None], 1).reshape(len(x), -1)
    values, places = lax.top_k(candidates, count)
    places = jnp.take_along_axis(chosen, places // _BLOCK, 1) * _BLOCK + places % _BLOCK
    return values, jnp.minimum(places, x.shape[1] - 1)


def _taken(cache: Any, rows: Array) -> Any:
    """A row's beams share its one copy of the encoder's keys and values."""

    def take(part: Any) -> Any:
        if not isinstance(part, nn.KVCache):
            return part[rows] if part.ndim else part
        key, value, position = (x[rows] for x in (part.key, part.value, part.position))
        return part._replace(key=key, value=value, position=position)

    return jax.tree.map(take, cache, is_leaf=lambda x: isinstance(x, nn.KVCache))


def seen_tokens(before: Array, tokens: Array, count: Array) -> Array:
    """Add the first `count` of each beam's tokens to a row's `[batch, vocab_size]` mask."""
    rows, room = tokens.shape
    written = jnp.where(jnp.arange(room)[None] < count, tokens, before.shape[1])
    before = before.repeat(rows // len(before), 0)
    return before.at[jnp.arange(rows)[:, None], written].set(True, mode="drop")


@functools.partial(jax.jit, static_argnames="room")
def search_beams(
    model: Any,
    token: Array,
    cache: Any,
    is_seen: Array | None,
    sampler: Any,
    stops: Array,
    steps: int,
    room: int,
) -> Array:
    """Run a sampler's beam search, with its repetition penalty."""

    def process(scores: Array, tokens: Array, count: Array) -> Array:
        seen = None if is_seen is None else seen_tokens(is_seen, tokens, count)
        return jnp.asarray(sampler.penalized(scores, seen))

    return jnp.asarray(sampler.beam_search.run(model, token, cache, stops, steps, room, process))
