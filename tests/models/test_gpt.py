import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from burnjax import models, ops, optim, train
from burnjax.models.sampling import Sampler
from burnjax.testing.assertions import compiled
from tests.helpers import assert_trees_close, compilations, drawn

CONFIG = models.GptConfig(vocab_size=11, max_length=8, d_model=8, n_heads=2, n_layers=2)
TOKENS = np.random.default_rng(0).integers(0, 11, (2, 8), np.int32)


@pytest.fixture(scope="module")
def gpt():
    return drawn(lambda: CONFIG.init(jax.random.key(0))).valid()


def test_a_key_gives_the_released_initial_weights_and_the_mlp_has_no_dropout(key):
    model = compiled(CONFIG.init)(key)
    params, layer = jax.device_get(model.params()), model.encoder.layers[1]
    first_values = {
        "embedding.token": -0.029258234,
        "embedding.position": -0.042723518,
        "encoder.layers.1.mha.query": 0.0026609411,
        "encoder.layers.1.mha.key": -0.0057113538,
        "encoder.layers.1.mha.value": 0.026602907,
        "encoder.layers.1.mha.output": 0.012755403,
        "encoder.layers.1.pwff.linear_inner": -0.011735177,
        "encoder.layers.1.pwff.linear_outer": -0.003727908,
    }
    drawn_values = {name: params[f"{name}.weight"][0, 0] for name in first_values}
    assert drawn_values == pytest.approx(first_values, rel=1e-5)
    assert [x.any() for id, x in params.items() if id.endswith("bias")] == [False] * 12
    assert (layer.mha.dropout.prob, layer.dropout.prob, layer.pwff.dropout.prob) == (0.1, 0.1, 0)


def test_cached_decoding_gives_the_full_logits_and_compiles_once(gpt):
    decode, cache, steps = compiled(models.Gpt.decode), gpt.init_cache(2, 8), []
    for at in range(8):
        with compilations() as seen:
            logits, cache = decode(gpt, TOKENS[:, at : at + 1], cache)
        assert len(seen) == (at == 0)
        steps.append(logits)
    assert_trees_close(np.concatenate(steps, 1), compiled(gpt)(TOKENS))


def test_greedy_tokens_are_the_likeliest_also_past_the_context(gpt):
    tokens, forward = np.asarray(gpt.generate(TOKENS[:, :3], 11, temperature=0)), compiled(gpt)
    assert tokens.shape == (2, 14)
    assert (tokens[:, :3] == TOKENS[:, :3]).all()
    assert (forward(tokens[:, :8]).argmax(2)[:, 2:] == tokens[:, 3:9]).all()
    assert (forward(tokens[:, 5:13]).argmax(2)[:, 3:] == tokens[:, 9:]).all()


def test_sampling_depends_on_the_key_and_compiles_no_more_for_new_values(gpt, key):
    sample, other_key = functools.partial(gpt.generate, TOKENS[:, :1], 7), jax.random.key(1)
    first = sample(key=key, temperature=3.0, top_p=0.9)
    with compilations() as seen:
        other = sample(key=other_key, temperature=4.0, top_p=0.8)
    assert not seen
    assert (first != other).any()
    assert (first == sample(key=key, temperature=3.0, top_p=0.9)).all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [1, 4, 2, 3]),
        (0.5, None, 1, [1, 16, 4, 9]),
        (1, 3, 1, [0, 4, 2, 3]),
        (1, 99, 0.75, [0, 4, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
        (1, None, 0, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(key, temperature, top_k, top_p, weights):
    logits = np.log(np.tile(np.float32([1, 4, 2, 3]), (20000, 1)))
    tokens = compiled(Sampler.draw)(Sampler.checked(key, temperature, top_k, top_p), logits, 0)
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gpt: gpt(np.zeros((1, 9), int)), "has room for 8. Shorten the input"),
        (lambda gpt: gpt(np.zeros(4, int)), r"expected \(batch, steps\)"),
        (lambda gpt: gpt.generate([1, 2], 1, temperature=0), r"pass \[tokens\]"),
        (lambda gpt: gpt.generate([[11]], 1, temperature=0), "got 11 in the prompt"),
        (lambda gpt: gpt.generate([[1]], 1), "temperature above 0 got the key None"),
        (
            lambda gpt: gpt.map(lambda _, x: np.asarray(x) * np.nan).generate(
                [[1]], 1, temperature=0
            ),
            "NaN logits",
        ),
    ],
)
def test_bad_input_is_explained(gpt, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(gpt)


def test_the_language_loss_is_the_cross_entropy_of_the_tokens_that_count(gpt):
    batch = np.where(np.arange(8) < np.array([[8], [3]]), TOKENS, -100)

    @compiled
    def both():
        logits = gpt(jnp.maximum(batch[:, :-1], 0))
        expected = ops.cross_entropy(logits, batch[:, 1:], pad_tokens=[-100])
        return train.language_modelling(gpt, batch, pad_tokens=[-100]), expected

    output, expected = both()
    assert output.weight.tolist() == [7, 2]
    assert_trees_close(jnp.average(output.loss, weights=output.weight), expected)


def test_it_learns_to_count_and_stays_tied(key):
    rows = (np.arange(11)[:, None] + np.arange(9)) % 11
    model = compiled(CONFIG.replace(d_model=16, n_layers=1).init)(key)
    optimizer = optim.AdamWConfig().init(0.02)
    learner = train.Learner(train.language_modelling, optimizer, progress=False)
    model = learner.fit(model, [rows] * 60).model
    assert model.head.weight is model.embedding.token.weight
    assert model.generate([[9]], 4, temperature=0).tolist() == [[9, 10, 0, 1, 2]]
