"""Text generation with a KV cache.

Prompts are read in chunks, and caches come in a few lengths, so that a few compiled programs serve
all prompts and all numbers of steps.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec as P
from jax.typing import ArrayLike

from burnjax import nn
from burnjax._utils.checks import integer
from burnjax.core import Module, named_modules
from burnjax.core.devices import to_numpy
from burnjax.core.dtypes import describe, upcast
from burnjax.core.sharding import yielding_on_auto_axes
from burnjax.models.beam_search import search_beams
from burnjax.models.generation_config import GenerationConfig
from burnjax.models.layers import check_mask_pad
from burnjax.models.sampling import Sampler

_SHORT_CHUNK, _LONG_CHUNK, _MIN_CACHE = 32, 256, 256
_STEPS_PER_CALL, _STEPS_PER_QUEUED_CALL = 64, 8
_FIRST_ROOM = 1024  # The steps for which a cache has room at first, if the text may end early.


class Prompt(NamedTuple):
    """NumPy's arrays unless they are traced, since each new shape would compile in JAX."""

    tokens: Any
    is_padding: Any

    def padded_to(self, length: int) -> "Prompt":
        widths, xp = [(0, 0), (length - self.tokens.shape[1], 0)], _namespace(*self)
        return Prompt(
            xp.pad(self.tokens, widths), xp.pad(self.is_padding, widths, constant_values=True)
        )

    def part(self, start: int, end: int | None = None) -> "Prompt":
        return Prompt(self.tokens[:, start:end], self.is_padding[:, start:end])


class TextGenerator(Module):
    """The base of the models that generate. Subclass it for one that is no `Decoder`.

    A subclass has a `Linear` field `head`, which makes its logits, and the methods `init_cache` and
    `decode`, with the signatures of a `Decoder`'s. Its cache may be any pytree of a fixed shape.
    """

    _continues_prompt: ClassVar[bool] = True

    def generate(
        self,
        prompt: ArrayLike,
        steps: int,
        *,
        key: Array | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        mask_pad: ArrayLike | None = None,
        stop_tokens: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        generation_config: GenerationConfig | None = None,
        num_return_sequences: int = 1,
    ) -> Array:
        """Continue each prompt, with a KV cache and without dropout.

        What is not passed comes from the model's `config.generation` and `config.stop_tokens`. So
        a pretrained model decodes greedily unless its generation config samples, or the call has
        `temperature`, `top_k`, `top_p` or `min_p`. A model without one samples at temperature 1.

        Args:
            prompt: `[batch, length]` tokens.
            steps: The number of new tokens. transformers' `max_new_tokens`.
            key: The random key to sample with.
            temperature: Divides the logits. 0 is greedy decoding, which needs no `key`.
            top_k: Sample from only this many of the likeliest tokens.
            top_p: Nucleus sampling, after `top_k`: keep the fewest tokens whose probabilities add
                up to at least this.
            min_p: After `top_p`, keep the tokens with at least this share of the top probability.
            mask_pad: `[batch, length]`, true at the prompt's padding, which may be on either side.
            stop_tokens: A row that draws one of these repeats it, and the work ends when all have.
                transformers' `eos_token_id`. With `()`, no row stops.
            repetition_penalty: Divides the positive logits of the tokens so far, and multiplies
                their negative ones.
            num_beams: Above 1, the width of a beam search, which returns each row's best text.
            length_penalty: That search divides a text's log-probability by its length to this
                power.
            generation_config: Takes the place of the model's.
            num_return_sequences: The result has so many rows in a run for each prompt, which is
                read only once.

        Returns:
            `[batch, length + steps]` tokens: the prompt, and what follows it. An encoder-decoder
            model returns the `[batch, steps]` new ones alone.
        """
        defaults = generation_config or self._config_field("generation", None)
        search = num_beams, length_penalty
        sampler = Sampler.checked(
            key, temperature, top_k, top_p, min_p, repetition_penalty, defaults, *search
        )
        given, stops = self._checked(prompt, steps, mask_pad, stop_tokens)
        start = given.tokens if self._continues_prompt else given.tokens[:, :0]
        room = _FIRST_ROOM if stops.size else steps
        copies = integer("generate", "num_return_sequences", num_return_sequences, minimum=1)
        new = _runs(self.valid(), given, steps, sampler, stops, _STEPS_PER_CALL, room, copies)
        runs = [start.repeat(copies, 0), *new]
        xp = _namespace(*runs)
        tokens = xp.concatenate(runs, 1)
        lacking = start.shape[1] + steps - tokens.shape[1]
        result: Array = jax.device_put(
            xp.concatenate([tokens, tokens[:, -1:].repeat(lacking, 1)], 1)
        )
        return result

    def stream(
        self,
        prompt: ArrayLike,
        steps: int,
        *,
        key: Array | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        mask_pad: ArrayLike | None = None,
        stop_tokens: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        generation_config: GenerationConfig | None = None,
    ) -> Iterator[Array]:
        """Yield each step's `[batch]` tokens of `generate`, until all rows have stopped."""
        defaults = generation_config or self._config_field("generation", None)
        search = num_beams, length_penalty
        sampler = Sampler.checked(
            key, temperature, top_k, top_p, min_p, repetition_penalty, defaults, *search
        )
        given, stops = self._checked(prompt, steps, mask_pad, stop_tokens)
        runs = _runs(self.valid(), given, steps, sampler, stops, 1, _FIRST_ROOM)
        return (jax.device_put(x[:, 0]) for x in runs)

    def _config_field(self, name: str, default: Any) -> Any:
        return getattr(getattr(self, "config", None), name, default)

    def _checked(
        self: Any, prompt: Any, steps: int, mask_pad: Any, stops: Any
    ) -> tuple[Prompt, Any]:
        if not self._predicts_next_token:
            raise ValueError(
                f"This {type(self).__name__} has no language-modelling head to generate with. "
                "Load it with head='causal_lm'."
            )
        integer("generate", "steps", steps, minimum=0)
        tokens = _tokens("prompt", prompt)
        if tokens.ndim != 2 or 0 in tokens.shape:
            raise ValueError(
                f"generate got a prompt of shape {tokens.shape}, but expected (batch, length) with "
                "at least one token. For one prompt, pass [tokens]."
            )
        is_padding = np.zeros(tokens.shape, bool) if mask_pad is None else _on_host(mask_pad)
        check_mask_pad("generate", is_padding, tokens.shape)
        if not isinstance(is_padding, Tracer) and is_padding.all(1).any():
            raise ValueError("generate got a row of padding alone, but expected a token in each.")
        if stops is None:  # A config may name a token that its model cannot draw.
            own = self._config_field("stop_tokens", ())
            stops = [token for token in own if 0 <= token < self.head.d_output]
        stops = _tokens("stop_tokens", stops).ravel()
        real = _namespace(tokens, is_padding).where(is_padding, 0, tokens)
        for name, values in (("the prompt", real), ("stop_tokens", stops)):
            is_unknown = (values < 0) | (values >= self.head.d_output)
            if not isinstance(values, Tracer) and is_unknown.any():
                raise ValueError(
                    f"generate got {values[is_unknown][0]} in {name}, but expected tokens from 0 "
                    f"to {self.head.d_output - 1}."
                )
        return Prompt(tokens.astype(np.int32), is_padding), stops.astype(np.int32)

    @property
    def _predicts_next_token(self: Any) -> bool:
        return self.head is not None and getattr(self, "pooler", None) is None

    @property
    def _max_context(self) -> int | None:
        return None

    def _prefill(self, prompt: Prompt, steps: int) -> tuple[Any, Any]:
        """Return the `[batch]` tokens to decode first, and a cache with room for `steps` more."""
        is_dynamic = any(_is_dynamic(part) for part in named_modules(self).values())
        # Its frequencies depend on the whole length, so the last token is read with the others too.
        rereads = is_dynamic and _has_kv_caches(jax.eval_shape(lambda: _empty_cache(self, 1, 1)))
        before = prompt if rereads else prompt.part(0, -1)
        length = before.tokens.shape[1]
        chunk = _SHORT_CHUNK if length <= _LONG_CHUNK // 2 else _LONG_CHUNK
        if is_dynamic:
            chunk *= max(-(-length // chunk), 1)
        length += -length % chunk
        before = before.padded_to(length)
        cache = _empty_cache(self, len(prompt.tokens), rounded_up(length + steps, _MIN_CACHE))
        for start in range(0, length, chunk):
            cache = _read_chunk(self, cache, before.part(start, start + chunk))
        if rereads:
            cache = jax.tree.map(
                lambda x: x._replace(position=x.position - 1), cache, is_leaf=_is_kv_cache
            )
        return prompt.tokens[:, -1], cache


def _is_kv_cache(part: Any) -> bool:
    return isinstance(part, nn.KVCache)


def _has_kv_caches(cache: Any) -> bool:
    return all(map(_is_kv_cache, jax.tree.leaves(cache, _is_kv_cache)))


def _is_dynamic(part: Module) -> bool:
    return isinstance(part, nn.Rope) and part._depends_on_length


def _rope_switches(model: Module, prompt: Prompt, steps: int) -> set[int]:
    """Return the text's lengths at which LongRoPE changes a row's frequencies, and so its cache."""
    ropes = (x.scaling for x in named_modules(model).values() if isinstance(x, nn.Rope))
    contexts = {x.original_max_positions or 0 for x in ropes if x and x.kind == "longrope"}
    first = prompt.tokens.shape[1]
    if not (contexts := {context for context in contexts if context + 1 < first + steps}):
        return set()
    if isinstance(prompt.is_padding, Tracer):
        raise ValueError(
            f"generate got a traced mask_pad for a text that may outgrow LongRoPE's first "
            f"{min(contexts)} positions, where each row is read again. Call it outside jit."
        )
    lengths = {x + 1 + int(padding) for x in contexts for padding in prompt.is_padding.sum(1)}
    return {length for length in lengths if first < length < first + steps}


def rounded_up(length: int, minimum: int) -> int:
    """Round to one of four lengths for each power of two."""
    unit = max(minimum, 1 << max(length.bit_length() - 3, 0))
    return length + -length % unit


def _namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(x, Tracer) for x in arrays) else np


def _on_host(x: Any) -> Any:
    if _namespace(*jax.tree.leaves(x)) is jnp:
        return jnp.asarray(x)
    return to_numpy(x) if isinstance(x, Array) else np.asarray(x)


def _tokens(name: str, given: Any) -> Any:
    tokens = _on_host(given)
    if tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"generate got {name} of {describe(tokens)}, but expected ints.")
    return tokens


class _Decoding(NamedTuple):
    token: Array
    cache: Any
    has_stopped: Array
    is_seen: Array | None  # [batch, vocab_size], for the repetition penalty.


@yielding_on_auto_axes
def _runs(
    model: Any,
    prompt: Prompt,
    steps: int,
    sampler: Sampler,
    stops: Any,
    run: int,
    first_room: int,
    copies: int = 1,
) -> Iterator[Any]:
    """Yield the new tokens, up to `run` columns at a time.

    The cache has room for `first_room` steps, and doubles whenever it is full.

    An accelerator would idle whenever the host looked at a result, as XLA does at each test of a
    `while_loop`. So there a call has a fixed length, and the next is queued before it is read.
    """
    xp, trips = _namespace(*prompt), None
    if xp is np and _is_on_an_accelerator(model):
        run = trips = min(run, _STEPS_PER_QUEUED_CALL)
    order = xp.argsort(~prompt.is_padding, axis=1, stable=True)  # Moves the padding to the left.
    tokens = xp.where(prompt.is_padding, 0, prompt.tokens)
    text = Prompt(*(xp.take_along_axis(x, order, 1) for x in (tokens, prompt.is_padding)))
    if sampler.beam_search and copies > 1:
        raise ValueError("A beam search returns one text. Leave out num_return_sequences.")
    if sampler.beam_search and steps:
        yield from _best_beams(model, text, steps, sampler, stops, run)
        return
    first, context, state = text.tokens.shape[1], model._max_context, None
    switches = _rope_switches(model, prompt, steps)
    while (length := text.tokens.shape[1]) < first + steps:
        lacking = first + steps - length
        room = length + first_room if state else first_room
        room = min(lacking, room + -room % run)  # A cache that goes on must not be overshot.
        room = min([room, *(at - length for at in switches if at > length)])
        if context:  # When it is full, the model goes on from its latest half.
            window = text.part(-((context + 1) // 2 if state else context))
            room = min(lacking, context + 1 - window.tokens.shape[1])
            token, cache = model._prefill(window, room)
        elif state and length not in switches and _are_kv_caches(state.cache):
            token, cache = state.token, _grown(state.cache, rounded_up(length + room, _MIN_CACHE))
        else:
            token, cache = model._prefill(text, room)
        if state is None:
            if copies > 1:
                token, cache = token.repeat(copies, 0), _repeated(cache, copies)
                text = Prompt(*(x.repeat(copies, 0) for x in text))
            history = text.tokens if model._continues_prompt else token[:, None]
            is_seen = None if sampler.repetition_penalty is None else _seen(model, history, text)
            state = _Decoding(token, cache, np.zeros(len(token), bool), is_seen)  # type: ignore[arg-type]
        state, parts, queue = state._replace(token=token, cache=cache), [text], []
        for done in range(0, room, run):
            count = min(run, room - done)
            state, drawn = _draw(model, state, sampler, stops, length + done, count, trips)
            queue.append((drawn, count))
            while len(queue) > (trips is not None and done + run < room):
                drawn, count = queue.pop(0)
                new = _on_host(drawn)[:, :count]
                if not isinstance(new, Tracer) and (new < 0).any():
                    raise ValueError("generate got NaN logits from the model. Check its weights.")
                yield new
                if _namespace(new, stops) is np and np.isin(new[:, -1], stops).all():
                    return
                parts.append(Prompt(new.copy(), np.zeros(new.shape, bool)))
        xp = _namespace(new, *text)
        text = Prompt(*(xp.concatenate(each, 1) for each in zip(*parts, strict=True)))


def _best_beams(
    model: Any, text: Prompt, steps: int, sampler: Sampler, stops: Any, run: int
) -> Iterator[Any]:
    """Like `_runs`, but no token is known before the search has ended."""
    if (context := model._max_context) and text.tokens.shape[1] + steps > context + 1:
        raise ValueError(
            f"generate got {text.tokens.shape[1]} tokens and {steps} steps, but a beam search "
            f"must fit the model's context of {context}. Take fewer steps."
        )
    if switches := _rope_switches(model, text, steps):
        raise ValueError(
            f"generate got {steps} steps, but LongRoPE changes its frequencies after "
            f"{min(switches) - text.tokens.shape[1]}, which a beam search cannot follow. Take at "
            "most so many, or num_beams=1."
        )
    token, cache = model._prefill(text, steps)
    history = text.tokens if model._continues_prompt else token[:, None]
    is_seen = None if sampler.repetition_penalty is None else _seen(model, history, text)
    room = rounded_up(steps, _STEPS_PER_CALL)
    tokens = _on_host(search_beams(model, token, cache, is_seen, sampler, stops, steps, room))
    for start in range(0, steps, run):
        new = tokens[:, start : min(start + run, steps)]
        if not isinstance(new, Tracer) and (new < 0).any():
            raise ValueError("generate got NaN logits from the model. Check its weights.")
        yield new
        if _namespace(new, stops) is np and np.isin(new[:, -1], stops).all():
            return


def _is_on_an_accelerator(model: Module) -> bool:
    weight = next((x for x in jax.tree.leaves(model) if isinstance(x, Array)), None)
    if weight is None or isinstance(weight, Tracer):
        return False
    return any(device.platform != "cpu" for device in weight.devices())


def _are_kv_caches(cache: Any) -> bool:
    """Any other cache cannot be made longer, so the text is read again into a new one."""
    return type(cache) is tuple and {type(x) for x in cache} <= {nn.KVCache, nn.DeltaNetCache}


@functools.partial(jax.jit, static_argnames="length")
def _grown(cache: tuple[Any, ...], length: int) -> tuple[Any, ...]:
    def longer(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, max(length - x.shape[2], 0)), (0, 0)])

    return tuple(
        x._replace(key=longer(x.key), value=longer(x.value)) if _is_kv_cache(x) else x
        for x in cache
    )


def _repeated(cache: Any, copies: int) -> Any:
    """On a mesh, each device then decodes its own share of the rows."""
    first = next(x for x in jax.tree.leaves(cache) if x.ndim)
    sharding = None if isinstance(first, Tracer) else first.sharding
    if not isinstance(sharding, NamedSharding) or not first.is_fully_addressable:
        return _repeated_rows(cache, copies, None)
    mesh = sharding.mesh
    splits = mesh.are_all_axes_auto and len(first) * copies % mesh.size == 0
    return _repeated_rows(
        cache, copies, sharding.update(spec=P(mesh.axis_names)) if splits else None
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repeated_rows(cache: Any, copies: int, sharding: NamedSharding | None) -> Any:
    def repeated(x: Array) -> Any:
        rows = x.repeat(copies, 0)
        return rows if sharding is None else lax.with_sharding_constraint(rows, sharding)

    return jax.tree.map(lambda x: repeated(x) if x.ndim else x, cache)


def _seen(model: Any, history: Any, text: Prompt) -> Any:
    xp, shape = _namespace(history, *text), (len(history), model.head.d_output)
    if model._continues_prompt:  # Padding counts as the row's last token, which is a real one.
        history = xp.where(text.is_padding, history[:, -1:], history)
    if xp is jnp:
        return jnp.put_along_axis(jnp.zeros(shape, bool), history, True, 1, inplace=False)
    np.put_along_axis(is_seen := np.zeros(shape, bool), history, True, 1)
    return is_seen


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_cache(model: Any, batch: int, length: int) -> Any:
    return model.init_cache(batch, length)


@functools.partial(jax.jit, donate_argnames="cache")
def _read_chunk(model: Any, cache: Any, chunk: Prompt) -> Any:
    return model.decode(chunk.tokens, cache, mask_pad=chunk.is_padding)[1]  # XLA drops the logits.


@functools.partial(jax.jit, donate_argnames="state", static_argnames="trips")
def _draw(
    model: Any,
    state: _Decoding,
    sampler: Sampler,
    stops: Array,
    position: Array,
    count: Array,
    trips: int | None = None,
) -> tuple[_Decoding, Array]:
    """Take `count` steps, or fewer if all rows stop. The last token fills the other columns.

    With `trips`, the loop runs so often in any case. The steps past `count` change only the cache.
    """
    columns = jnp.arange(_STEPS_PER_CALL)[None]

    def step(carry: tuple[Array, _Decoding, Array]) -> tuple[Array, _Decoding, Array]:
        done, (token, cache, has_stopped, is_seen), drawn = carry
        logits, cache = model.decode(token[:, None], cache)
        new = sampler.draw(sampler.penalized(upcast(logits[:, 0]), is_seen), position + done)
        token = jnp.where(has_stopped | (done >= count), token, new)
        if is_seen is not None:
            is_seen = is_seen.at[jnp.arange(len(token)), token].set(True)
        state = _Decoding(token, cache, jnp.isin(token, stops) | (token < 0), is_seen)
        return done + 1, state, jnp.where(columns >= done, token[:, None], drawn)

    def goes_on(carry: tuple[Array, _Decoding, Array]) -> Array:
        return (carry[0] < count) & ~carry[1].has_stopped.all()

    start = jnp.int32(0), state, state.token[:, None].repeat(_STEPS_PER_CALL, 1)
    if trips is None:
        return lax.while_loop(goes_on, step, start)[1:]
    return lax.scan(lambda carry, _: (step(carry), None), start, length=trips)[0][1:]
