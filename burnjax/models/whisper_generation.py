"""Whisper's decoding: its prompt of special tokens, and the tokens that it may not write."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from pydantic import NonNegativeInt

from burnjax._utils.hub_library import import_transformers
from burnjax.core.dtypes import upcast
from burnjax.core.errors import InputError, suggest
from burnjax.models.beam_search import LogitsProcessor, seen_tokens
from burnjax.models.generation_config import GenerationConfig
from burnjax.models.sampling import Sampler

DETECTED = -1  # In a prompt, the place of the language that the model hears.


class WhisperGenerationConfig(GenerationConfig):
    """The defaults of Whisper's `generate`, and its special tokens, under transformers' names.

    Attributes:
        language: A code such as `"en"`, or a name. By default, the model detects it.
        task: `"transcribe"`, or `"translate"` into English.
        return_timestamps: Whether the model writes timestamp tokens.
        suppress_tokens: Those that it never writes.
        begin_suppress_tokens: Those that it never begins with.
        lang_to_id: The pairs of a language, such as `"<|en|>"`, and its token.
        task_to_id: Likewise for the tasks.
        no_timestamps_token_id: The token that turns timestamps off. All after it are timestamps.
        max_initial_timestamp_index: The latest that the first timestamp may be.
        forced_decoder_ids: The tokens after the decoder's first, without `language` and `task`.
            -1 stands for the detected language.
    """

    _own_unsupported: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("logprob_threshold", "compression_ratio_threshold")),
        "no_speech_threshold": None,
        "condition_on_prev_tokens": False,
    }

    language: str | None = None
    task: str | None = None
    return_timestamps: bool = False
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    lang_to_id: tuple[tuple[str, NonNegativeInt], ...] = ()
    task_to_id: tuple[tuple[str, NonNegativeInt], ...] = ()
    no_timestamps_token_id: NonNegativeInt | None = None
    max_initial_timestamp_index: NonNegativeInt | None = None
    forced_decoder_ids: tuple[int, ...] = ()

    @classmethod
    def _read(cls, fields: Mapping[str, Any], model_fields: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._read(fields, model_fields)
        options.pop("do_sample", None)  # In transformers too, only a call's temperature samples.
        for name in ("lang_to_id", "task_to_id"):
            if isinstance(options.get(name), dict):
                options[name] = sorted(options[name].items())
        forced = fields.get("forced_decoder_ids") or model_fields.get("forced_decoder_ids") or []
        tokens = [x[-1] if isinstance(x, list) and x else x for x in forced]
        if forced != [[place, token] for place, token in enumerate(tokens, 1)]:
            raise InputError(f"forced_decoder_ids is {forced!r:.80}, but expected places from 1.")
        return options | {"forced_decoder_ids": [DETECTED if x is None else x for x in tokens]}

    def _written(self) -> dict[str, Any]:
        fields = super()._written()
        if forced := [None if x == DETECTED else x for x in self.forced_decoder_ids]:
            fields["forced_decoder_ids"] = [list(pair) for pair in enumerate(forced, 1)]
        return {k: dict(x) if k.endswith("_to_id") else x for k, x in fields.items()}

    def _prompt(self) -> list[int]:
        """Return the tokens that follow the decoder's first."""
        tokens = [DETECTED]
        if self.language is not None:
            tokens = [self._language_token(self.language)]
        elif self.task is None:
            tokens = list(self.forced_decoder_ids) or tokens
        if tokens[0] == DETECTED and not self.lang_to_id:
            del tokens[0]
        tasks = dict(self.task_to_id)
        if task := self.task or ("transcribe" if self.language and tasks else None):
            if task not in tasks:
                advice = suggest(task, tasks) if tasks else "It has none, so leave the task out."
                raise InputError(f"The model's generation config has no task {task!r}. {advice}")
            tokens.append(tasks[task])
        if (off := self.no_timestamps_token_id) is None and self.return_timestamps:
            raise InputError(
                "Timestamps, and so audio longer than the model's window, need "
                "no_timestamps_token_id in the generation config. Copy the generation_config.json "
                "of the Whisper that this model was tuned from."
            )
        tokens = [token for token in tokens if token != off]
        return tokens if off is None or self.return_timestamps else [*tokens, off]

    def _language_token(self, language: str) -> int:
        codes = {name.strip("<|>"): token for name, token in self.lang_to_id}
        if not codes:
            raise InputError(
                f"Got the language {language!r}, but the model's generation config has no "
                "lang_to_id, as for a model that knows only English. Leave the language out."
            )
        if (code := language.lower().strip("<|>")) not in codes:
            import_transformers("A language's name")
            module = importlib.import_module("transformers.models.whisper.tokenization_whisper")
            code = module.TO_LANGUAGE_CODE.get(code, code)
        if code not in codes:
            raise InputError(f"The model has no language {language!r}. {suggest(code, codes)}")
        return codes[code]


def whisper_tokens(
    model: Any, features: Any, steps: int | None, sampler: Sampler, languages: Any = DETECTED
) -> tuple[Any, Any]:
    """Return `[batch, steps]` new tokens, and the `[batch, length]` prompts that they follow.

    `languages` are the tokens of those rows whose language need not be detected again.
    """
    own, limit = model.config.generation, model.config.max_length
    prompt = (model.config.decoder_start_token, *own._prompt())
    if steps is None:
        steps = own.max_new_tokens or min(own.max_length or limit, limit - len(prompt))
    if not 0 <= steps <= limit - len(prompt):
        raise InputError(
            f"generate got steps={steps}, but expected 0 to {limit - len(prompt)}: the model has "
            f"{limit} positions, and its prompt takes {len(prompt)}."
        )
    room = min(max(1 << (steps - 1).bit_length(), 64), limit - len(prompt))
    tokens, prompts = _decoded(model.valid(), features, sampler, steps, languages, prompt, room)
    if not isinstance(tokens, Tracer) and ((tokens := np.asarray(tokens)) < 0).any():
        raise InputError("Whisper gave NaN logits. Check the audio, and the weights.")
    return tokens[:, :steps], prompts


@functools.partial(jax.jit, static_argnames=("prompt", "room"))
def _decoded(
    model: Any,
    features: Array,
    sampler: Sampler,
    steps: Array,
    languages: Array,
    prompt: tuple[int, ...],
    room: int,
) -> tuple[Array, Array]:
    own, batch, vocab_size = model.config.generation, len(features), model.head.d_output
    cache = model.init_cache(model.encode(features), len(prompt) + room)
    prompts, unread = jnp.tile(jnp.array(prompt, jnp.int32), (batch, 1)), 0
    if DETECTED in prompt:
        logits, cache = model.decode(prompts[:, :1], cache)
        choices = jnp.array([token for _, token in own.lang_to_id], jnp.int32)
        heard = choices[logits[:, 0, choices].argmax(1)]
        prompts, unread = prompts.at[:, 1].set(jnp.where(languages < 0, heard, languages)), 1
    if unread < len(prompt) - 1:
        cache = model.decode(prompts[:, unread:-1], cache)[1]
    stops = jnp.array(model.config.stop_tokens, jnp.int32)
    in_prompt = jnp.zeros((batch, vocab_size), bool)
    in_prompt = jnp.put_along_axis(in_prompt, prompts, True, 1, inplace=False)

    def process(scores: Array, tokens: Array, count: Array) -> Array:
        ids = np.arange(vocab_size)[None]
        is_early = np.isin(ids, own.begin_suppress_tokens) & (count == 0)
        scores = sampler.penalized(scores, seen_tokens(in_prompt, tokens, count))
        scores = jnp.where(np.isin(ids, own.suppress_tokens) | is_early, -jnp.inf, scores)
        if own.return_timestamps:
            scores = _with_timestamp_rules(scores, tokens, count, own, model.config.stop_tokens)
        return scores

    run = sampler.beam_search.run if sampler.beam_search else functools.partial(_drawn, sampler)
    return run(model, prompts[:, -1], cache, stops, steps, room, process), prompts


def _drawn(
    sampler: Sampler,
    model: Any,
    token: Array,
    cache: Any,
    stops: Array,
    steps: Array,
    room: int,
    process: LogitsProcessor,
) -> Array:
    """Return `[batch, room]` tokens, of which a row's last fills the other columns."""

    def step(carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        count, has_stopped, tokens, cache = carry
        logits, cache = model.decode(tokens[:, -1:], cache)
        new = sampler.draw(process(upcast(logits[:, 0]), tokens, count), count)
        new = jnp.where(has_stopped, tokens[:, -1], new)
        tokens = jnp.where(jnp.arange(room)[None] >= count, new[:, None], tokens)
        return count + 1, jnp.isin(new, stops) | (new < 0), tokens, cache

    start = jnp.int32(0), jnp.zeros(len(token), bool), token[:, None].repeat(room, 1), cache
    return lax.while_loop(lambda x: (x[0] < steps) & ~x[1].all(), step, start)[2]


def _with_timestamp_rules(
    scores: Array, tokens: Array, count: Array, own: Any, stops: tuple[int, ...]
) -> Array:
    """Each segment of text stands between two timestamps, and time never goes back."""
    first, ids = own.no_timestamps_token_id + 1, jnp.arange(scores.shape[1])[None]
    is_time, columns = ids >= first, jnp.arange(tokens.shape[1])[None]
    times = jnp.where((columns < count) & (tokens >= first), tokens, 0)
    last, before = (((columns == count - x) & (times > 0)).any(1, keepdims=True) for x in (1, 2))
    opens, closes = last & (before | (count < 2)), last & ~before & (count >= 2)
    earliest = times.max(1, keepdims=True) + ~closes  # A segment may start where the last ended.
    is_banned = (ids == first - 1) | (is_time & (opens | (ids < earliest)))
    is_banned |= closes & (ids < min(stops, default=first))
    latest = own.max_initial_timestamp_index
    is_banned |= (count == 0) & (~is_time | (latest is not None and ids > first + latest))
    scores = jnp.where(is_banned, -jnp.inf, scores)
    # A timestamp is due when all of them together are likelier than any one other token.
    is_due = jax.nn.logsumexp(scores[:, first:], 1) > scores[:, :first].max(1)
    return jnp.where(is_due[:, None] & ~is_time, -jnp.inf, scores)
