"""transformers' batches, DPO, GRPO and distillation, against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from burnjax import InputError, data, models, nn, train
from tests.helpers import assert_trees_close
from tests.models.tiny import MASK_PAD, SIZES, TOKENS, tiny

LABELS = np.where(np.arange(7) < 2, -100, TOKENS)
BATCH = {"input_ids": TOKENS, "attention_mask": ~MASK_PAD, "labels": LABELS}
EXAMPLES = [{x: BATCH[x][at][~MASK_PAD[at]] for x in ("input_ids", "labels")} for at in range(3)]
IS_SCORED = (LABELS[:, 1:] >= 0) & ~MASK_PAD[:, 1:] & ~MASK_PAD[:, :-1]


def mean(output):
    return (output.loss * output.weight).sum() / output.weight.sum()


def log_softmax(model, temperature=1):
    logits = jax.jit(lambda x: x(TOKENS, mask_pad=MASK_PAD))(model)
    return jax.nn.log_softmax(logits[:, :-1] / temperature)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_form_of_a_batch_has_the_loss_of_the_logits(name):
    picked = np.take_along_axis(log_softmax(model := tiny(name)), TOKENS[:, 1:, None], 2)[..., 0]
    assert_allclose(jax.jit(train.token_log_probs)(model, BATCH), picked * IS_SCORED, atol=1e-5)
    flat = {x: np.concatenate([each[x] for each in EXAMPLES])[None] for x in EXAMPLES[0]}
    flat["position_ids"] = np.concatenate([np.arange(len(x["labels"])) for x in EXAMPLES])[None]
    for batch in (BATCH, flat, *data.packing_loader(EXAMPLES, 3)):
        output = jax.jit(train.language_modelling)(model, batch)
        assert output.weight.sum() == IS_SCORED.sum()
        assert_allclose(mean(output), -picked[IS_SCORED].mean(), rtol=1e-5)


def test_a_scored_step_that_the_batch_leaves_out_is_no_silent_zero():
    batch = BATCH | {"scored_steps": np.array([[1, 2]] * 3)}
    assert np.isnan(jax.jit(train.language_modelling)(tiny("llama"), batch).loss[0])


def test_distillation_is_the_kl_divergence_of_the_whole_logits():
    student, teacher = tiny("llama"), tiny("gpt2")
    own, target = log_softmax(student, 2), log_softmax(teacher, 2)
    kl = (np.exp(target) * (target - own)).sum(2)[IS_SCORED].mean()
    loss = functools.partial(train.distillation, teacher=teacher, temperature=2.0, alpha=0.25)
    output = jax.jit(loss)(student, next(iter(data.packing_loader(EXAMPLES, 3))))
    hard = mean(jax.jit(train.language_modelling)(student, BATCH))
    assert_allclose(mean(output), 0.25 * 4 * kl + 0.75 * hard, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["language_modelling", "dpo", "grpo", "distillation"])
def test_no_method_holds_the_logits(method):
    vocabulary, tokens = 40_000, jax.ShapeDtypeStruct((4, 1024), jnp.int32)
    base = models.LlamaConfig(**SIZES | {"vocab_size": vocabulary}).init(key := jax.random.key(0))
    batch = {"input_ids": tokens, "advantages": jnp.ones(4)}
    batch = {"chosen": batch, "rejected": batch} if method == "dpo" else batch
    keywords = {"distillation": {"teacher": base}}.get(method, {})
    step = train.Step(functools.partial(getattr(train, method), **keywords), optax.sgd(0.1))
    state = step.init(nn.apply_lora(base, 2, key=key))
    used = jax.jit(step).lower(state, batch).compile().memory_analysis().temp_size_in_bytes
    assert used < tokens.size * vocabulary * 4 / 4


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        (train.language_modelling, {"tokens": TOKENS}, "keys tokens, but expected input_ids"),
        (train.language_modelling, BATCH | {"labels": LABELS[:, 1:]}, "Labels are not shifted"),
        (train.dpo, BATCH, "under each of 'chosen' and 'rejected'"),
        (train.dpo, {"chosen": BATCH, "rejected": BATCH}, "no adapters to leave out"),
        (train.grpo, BATCH, "got no advantages"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(loss, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(loss, tiny("llama"), batch)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_neither_dropout_nor_checkpointing_changes_the_comparison_with_the_reference(method):
    base = models.GptConfig(max_length=8, dropout=0.5, **SIZES).init(key := jax.random.key(0))
    model = nn.apply_lora(base, 2, key=key, pattern="encoder.*")
    model = model.with_params({id: x + 0.3 for id, x in model.params().items()})
    batch = {"chosen": BATCH, "rejected": BATCH | {"labels": TOKENS}}
    batch = batch if method == "dpo" else BATCH | {"advantages": np.ones(3, np.float32)}
    expected = mean(getattr(train, method)(model.valid(), batch, reference=base))
    step = train.Step(getattr(train, method), optax.sgd(0.1), activation_checkpointing=True)
    assert_allclose(jax.jit(step)(step.init(model), batch)[1].loss, expected, rtol=1e-5)


def test_a_loss_of_ones_own_gets_the_base_under_activation_checkpointing():
    def loss(model, batch):
        return train.language_modelling(nn.without_adapters(model), batch)

    model = nn.apply_lora(base := tiny("llama"), 2, key=jax.random.key(0), pattern="blocks.*")
    model = model.with_params({id: x + 0.3 for id, x in model.params().items()})
    step = train.Step(loss, optax.sgd(0.1), activation_checkpointing=True)
    expected = mean(jax.jit(train.language_modelling)(base, BATCH))
    assert_allclose(jax.jit(step)(step.init(model), BATCH)[1].loss, expected, rtol=1e-5)


def test_a_group_is_what_its_prompts_would_give_one_by_one():
    options = {"key": jax.random.key(0), "temperature": 1.0}
    group = tiny("llama").generate(TOKENS, 5, mask_pad=MASK_PAD, num_return_sequences=2, **options)
    prompts, mask = TOKENS.repeat(2, 0), MASK_PAD.repeat(2, 0)
    assert (group == tiny("llama").generate(prompts, 5, mask_pad=mask, **options)).all()


PROMPTS = [{"input_ids": [2, 3, at + 4], "wanted": chr(at + 1)} for at in range(6)]


def wanted(prompts, completions, wanted):
    return [text.count(letter) for text, letter in zip(completions, wanted, strict=True)]


def rollout(reward=wanted):
    return train.Rollout(data.ByteTokenizer(), reward, max_new_tokens=5, num_generations=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda *_, **__: [1.0], "expected a list of 18 finite numbers"),
        (lambda _, texts, **__: ["good"] * len(texts), "expected a list of 18 finite numbers"),
        (lambda _, texts, **__: [None] * len(texts), "None or NaN for the completion"),
    ],
)
def test_a_reward_that_is_no_number_is_refused(reward, message):
    with pytest.raises(InputError, match=message):
        rollout(reward)(tiny("llama"), PROMPTS, jax.random.key(0))


@pytest.mark.slow
def test_a_learner_with_a_rollout_resumes_within_an_epoch(tmp_path):
    model = nn.apply_lora(tiny("llama"), 2, key=jax.random.key(0))

    def fit(folder, steps, prompts=PROMPTS):
        options = {"max_steps": steps, "accumulate": 2, "progress": False, "rollout": rollout()}
        learner = train.Learner(
            train.grpo, optax.adam(0.05), directory=tmp_path / folder, **options
        )
        return learner.fit(model, [[row] for row in prompts], [prompts], resume=True)

    fit("broken", 4)
    with pytest.raises(InputError, match="data is not what the run began with"):
        fit("broken", 5, PROMPTS[::-1])
    resumed, whole = fit("broken", 5), fit("whole", 5)
    assert resumed.history == whole.history
    assert {"reward", "length", "kl"} <= whole.history[-1].keys()
    assert_trees_close(resumed.model, whole.model, 0)
