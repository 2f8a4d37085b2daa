"""Choosing the next token: greedy decoding, or sampling with top-k, top-p, min-p and a penalty."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from burnjax._utils.checks import integer, scalar
from burnjax.core.dtypes import upcast
from burnjax.core.scope import check_key
from burnjax.models.beam_search import BeamSearch
from burnjax.models.generation_config import (
    BEAM_FIELDS,
    SAMPLING_FIELDS,
    SEARCH_FIELDS,
    GenerationConfig,
)

_TOP_K_OF_TRANSFORMERS = 50


class Sampler(struct.PyTreeNode):
    """Without a key, it takes the likeliest token. Without `top_p`, it need not sort."""

    key: Array | None
    temperature: ArrayLike
    top_p: ArrayLike | None
    top_k: int | None = struct.field(pytree_node=False)
    repetition_penalty: ArrayLike | None
    min_p: ArrayLike | None
    beam_search: BeamSearch | None = None

    @classmethod
    def checked(
        cls,
        key: Array | None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        defaults: GenerationConfig | None = None,
        num_beams: int | None = None,
        length_penalty: float | None = None,
    ) -> Self:
        """Take the options that are None from `defaults`.

        Any option of sampling turns that on and the config's beam search off, and the reverse.
        """
        own = defaults or GenerationConfig(do_sample=True, top_k=0)
        is_chosen = any(x is not None for x in (temperature, top_k, top_p, min_p))
        beams = _or(num_beams, 1 if is_chosen else own.num_beams)
        search = BeamSearch.checked(beams, length_penalty, own)
        samples = is_chosen or (own.do_sample and not (search and num_beams))
        usual = own.temperature if samples else 0
        scale = scalar("generate", "temperature", _or(temperature, usual), 0)
        mass = scalar("generate", "top_p", _or(top_p, own.top_p), 0, 1)
        share = scalar("generate", "min_p", _or(min_p, own.min_p), 0, 1)
        penalty = _or(repetition_penalty, own.repetition_penalty)
        penalty = scalar("generate", "repetition_penalty", penalty, math.ulp(0))
        if top_k is None:
            top_k = _or(own.top_k, _TOP_K_OF_TRANSFORMERS * own.do_sample) or None
        else:
            top_k = integer("generate", "top_k", top_k, minimum=1)
        is_greedy = isinstance(scale, float) and scale == 0
        _check_supported(own, is_chosen or num_beams is not None, is_greedy, search is not None)
        if is_greedy:
            return cls(None, scale, None, None, _unless(1, penalty), None, search)
        check_key(key, "generate with a temperature above 0")
        return cls(key, scale, _unless(1, mass), top_k, _unless(1, penalty), _unless(0, share))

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
            if self.min_p is not None:  # The likeliest token's score is 0.
                scores = jnp.where(scores < jnp.log(self.min_p), -jnp.inf, scores)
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


def _check_supported(
    defaults: GenerationConfig, is_chosen: bool, is_greedy: bool, has_beams: bool
) -> None:
    """A call that chooses how to decode has no use for the config's own kind of search."""
    if has_beams and not is_greedy:
        raise ValueError(
            "generate got num_beams above 1 together with do_sample or a temperature, but its beam "
            "search does not sample. Pass either num_beams or a temperature."
        )
    unused = [*(SEARCH_FIELDS if is_chosen else ()), *(SAMPLING_FIELDS if is_greedy else ())]
    unused += () if has_beams else BEAM_FIELDS
    if names := [name for name in defaults.unsupported if name not in unused]:
        raise ValueError(
            f"The model's generation config sets {', '.join(names)}, which generate lacks. To do "
            "without that config, pass generation_config=models.GenerationConfig(), or to the "
            "command --ignore-generation-config."
        )


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _unless(neutral: float, x: ArrayLike) -> ArrayLike | None:
    return None if isinstance(x, float) and x == neutral else x
