"""Generation: padded prompts, stop tokens, streaming, the penalty, and what compiles."""

import itertools

import jax
import numpy as np
import pytest

import burnjax as bj
from burnjax import models, nn, train
from burnjax.models import generation
from burnjax.testing.assertions import compiled
from tests.helpers import compilations
from tests.models.tiny import MASK_PAD, TOKENS, tiny

STEPS = 9


def greedy(model, prompt=TOKENS, steps=STEPS, **options):
    return np.asarray(model.generate(prompt, steps, temperature=0, **options))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gpt2", "t5"])
def test_each_row_of_a_padded_prompt_gets_its_likeliest_tokens(name):
    model, options = tiny(name), {"mask_pad": MASK_PAD, "repetition_penalty": 1.5}
    new = greedy(model, np.where(MASK_PAD, -7, TOKENS), **options)[:, -STEPS:]
    assert len(np.unique(new)) > 2
    forward = compiled(type(model).forward)
    for row in (1, 2):
        prompt = TOKENS[row, ~MASK_PAD[row]]
        text = np.array([*([0] if name == "t5" else prompt), *new[row]], np.int32)
        logits = np.array(forward(model, *[prompt[None]] * (name == "t5"), text[None])[0])
        for at in range(len(text) - STEPS, len(text)):
            scores, seen = logits[at - 1], np.unique(text[:at])
            scores[seen] *= np.where(scores[seen] < 0, 1.5, 1 / 1.5)
            assert scores.argmax() == text[at]


def test_a_stopped_row_repeats_its_stop_token_and_a_stream_ends_with_the_last(key):
    model, options = tiny("llama"), {"key": key, "temperature": 4.0}
    free = np.asarray(model.generate(TOKENS, 80, **options))[:, 7:]
    stops = [free[0, 2], free[1, 5]]
    ends = np.isin(free, stops).argmax(1)
    expected = np.take_along_axis(free, np.minimum(np.arange(80), ends[:, None]), 1)
    stopped = model.generate(TOKENS, 80, stop_tokens=stops, **options)
    np.testing.assert_array_equal(stopped, np.concatenate([TOKENS, expected], 1))
    streamed = np.stack(list(model.stream(TOKENS, 80, stop_tokens=stops, **options)), 1)
    np.testing.assert_array_equal(streamed, expected[:, : ends.max() + 1])


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_other_lengths_compile_nothing(name):
    greedy(model := tiny(name))
    with compilations() as seen:
        for length, steps in ((1, 3), (2, 20), (40, 5)):
            greedy(model, np.resize(TOKENS, (3, length)), steps)
        list(model.stream(TOKENS, 2, temperature=0))
    assert not seen


def test_a_long_prompt_in_chunks_gives_the_token_of_one_pass():
    model, prompt = tiny("llama"), np.random.default_rng(0).integers(0, 13, (3, 70))
    assert (greedy(model, prompt, 1)[:, -1] == compiled(model)(prompt)[:, -1].argmax(1)).all()


def test_a_model_of_ones_own_generates():
    class Bigram(models.TextGenerator):
        head: nn.Linear

        def init_cache(self, batch, length):
            return ()

        def decode(self, tokens, cache, *, mask_pad=None):
            return self.head(jax.nn.one_hot(tokens, 5)), cache

    counting = Bigram(nn.Linear(bj.Param(np.roll(np.eye(5, dtype=np.float32), 1, 1))))
    assert greedy(counting, [[0, 3]], 3).tolist() == [[0, 3, 4, 0, 1]]


@pytest.mark.parametrize("name", ["roberta", "qwen2"])
def test_the_language_loss_refuses_other_heads(name):
    with pytest.raises(TypeError, match="does not predict the next token"):
        train.language_modelling(tiny(name), TOKENS)


def test_it_works_under_jit():
    def run(model, prompt, mask_pad):
        return model.generate(
            prompt, STEPS, temperature=0, mask_pad=mask_pad, repetition_penalty=1.5
        )

    arguments = tiny("llama"), TOKENS, MASK_PAD
    np.testing.assert_array_equal(jax.jit(run)(*arguments), run(*arguments))


def test_a_quantized_model_with_adapters_decodes_as_its_floats_do(key):
    adapted = compiled(lambda x: nn.apply_lora(nn.quantize(x), 2, key=key))(tiny("llama"))
    adapted = adapted.with_params({id: np.cos(x) for id, x in adapted.params().items()})
    assert adapted.init_cache(1, 4)[0].key.dtype == np.float32
    np.testing.assert_array_equal(
        greedy(adapted), greedy(compiled(nn.remove_parametrizations)(adapted))
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2", {}, "no language-modelling head"),
        ("llama", {"stop_tokens": 13}, "got 13 in stop_tokens"),
        ("llama", {"stop_tokens": "</s>"}, "expected ints"),
        ("llama", {"mask_pad": np.ones((3, 7), bool)}, "a row of padding alone"),
        ("llama", {"mask_pad": np.ones((3, 7), int)}, "attention_mask == 0"),
        ("llama", {"repetition_penalty": 0}, "repetition_penalty=0"),
    ],
)
def test_bad_options_are_explained_before_a_stream_starts(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny(name).stream(TOKENS, 1, temperature=0, **options)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_stream_makes_no_cache_for_steps_that_it_may_never_take(name, monkeypatch):
    def draw(model, state, *_):
        lengths.append(state.cache[0].key.shape[2])
        return state, np.zeros((3, 1), np.int32)

    lengths = []
    monkeypatch.setattr(generation, "_draw", draw)
    list(itertools.islice(tiny(name).stream(TOKENS, 10**6, temperature=0), 4000))
    assert all(made < x <= 2 * made + 2048 for made, x in enumerate(lengths))
    assert len(set(lengths)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gpt2"])  # A cache that grows, and a full context.
def test_an_accelerator_gets_the_same_tokens_and_never_waits_for_the_host(name, key, monkeypatch):
    model, events, (draw, read) = tiny(name), [], (generation._draw, generation._on_host)
    options = {"key": key, "mask_pad": MASK_PAD, "repetition_penalty": 1.3}
    whole = np.asarray(model.generate(TOKENS, 70, stop_tokens=(), **options))
    stops = whole[:, -60].tolist()
    stopped = model.generate(TOKENS, 70, stop_tokens=stops, **options)

    def noted_draw(*args):
        if "draw" not in events:
            assert "while[" not in str(draw.trace(*args).jaxpr)
        events.append("draw")
        return draw(*args)

    monkeypatch.setattr(generation, "_is_on_an_accelerator", lambda model: True)
    monkeypatch.setattr(generation, "_FIRST_ROOM", 21)
    monkeypatch.setattr(generation, "_draw", noted_draw)
    monkeypatch.setattr(generation, "_on_host", lambda x: events.append("read") or read(x))
    unused = min(set(range(model.head.d_output)) - set(whole[:, -70:].ravel()), default=())
    np.testing.assert_array_equal(model.generate(TOKENS, 70, stop_tokens=unused, **options), whole)
    assert events[events.index("draw") :][:3] == ["draw", "draw", "read"]
    np.testing.assert_array_equal(model.generate(TOKENS, 70, stop_tokens=stops, **options), stopped)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "grows"), [("mistral", True), ("t5", True), ("llama", False)])
def test_a_cache_that_grows_gives_the_same_tokens(name, grows, key, monkeypatch):
    model, options = tiny(name), {"key": key, "mask_pad": MASK_PAD, "stop_tokens": ()}
    whole = model.generate(TOKENS, 300, **options)[:, -300:]
    monkeypatch.setattr(generation, "_FIRST_ROOM", 60)
    if not grows:  # As for a cache of another type.
        monkeypatch.setattr(generation, "_are_kv_caches", lambda cache: False)
    np.testing.assert_array_equal(np.stack(list(model.stream(TOKENS, 300, **options)), 1), whole)
