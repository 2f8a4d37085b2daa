"""The losses and gradients of post-training, beside those of TRL's trainers."""

import functools

import jax
import numpy as np
import pytest

from burnjax import data, models, nn, train
from tests.models.chat import CHATML, talk, write_chat_model

trl, torch, peft, datasets = map(pytest.importorskip, ("trl", "torch", "peft", "datasets"))
pytestmark = pytest.mark.slow

TAGGED = CHATML.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}",
)
UNENDING = CHATML.replace("<|im_end|>\n", "<|im_end|>")  # TRL's DPO would score that newline too.
CHATS = [talk("Hi", "Hello there"), talk("2+2?", "4", "And 3+3?", "It is 6."), talk("Bye", "Bye")]
PAIRS = [
    {"prompt": talk(x), "chosen": talk(x, y)[1:], "rejected": talk(x, z)[1:]}
    for x, y, z in [("Hi", "Hello there", "No"), ("2+2?", "4", "Surely 22"), ("Bye", "Bye", "Stay")]
]


def trainer_of(cls, config, folder, rows, lora, options, **more):
    """Its weights have moved from the reference's. Ours are the same."""
    usual = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    trainer = cls(
        str(folder),
        args=config(str(folder / "out"), **usual | {"per_device_train_batch_size": 3} | options),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear") if lora else None,
        **more,
    )
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
    trainer.current_gradient_accumulation_steps = 1
    return trainer, as_ours(trainer.model, folder / "moved")


def as_ours(model, folder):
    model.save_pretrained(folder)
    return models.from_pretrained(folder)


def assert_same(trainer, their_batch, model, loss, batch, folder):
    expected = trainer.compute_loss(trainer.model.train(), their_batch)
    expected.backward()

    def mean(params):
        output = loss(model.with_params(params), batch)
        return (output.loss * output.weight).sum() / output.weight.sum()

    value, grads = jax.jit(jax.value_and_grad(mean))(model.params())
    assert value == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    with torch.no_grad():  # The files turn their gradients into ours, whatever the layouts.
        for weight in trainer.model.parameters():
            if weight.requires_grad:
                weight.copy_(weight.grad)
    theirs = as_ours(trainer.model, folder / "gradients").params()
    assert theirs.keys() == grads.keys()
    for id, grad in grads.items():
        assert np.linalg.norm(grad - theirs[id]) < 1e-4 * np.linalg.norm(theirs[id]), id


@pytest.mark.parametrize("lora", [True, False])
def test_chat_tuning(tmp_path, lora):
    folder, rows = write_chat_model(tmp_path, TAGGED), [{"messages": x} for x in CHATS]
    options = {"assistant_only_loss": True}
    trainer, model = trainer_of(trl.SFTTrainer, trl.SFTConfig, folder, rows, lora, options)
    tokenizer = data.load_tokenizer(folder)
    (batch,) = data.packing_loader([data.tokenize_chat(tokenizer, x)[0] for x in rows], 3)
    theirs = next(iter(trainer.get_train_dataloader()))
    assert_same(trainer, theirs, model, train.language_modelling, batch, folder)


@pytest.mark.parametrize("lora", [True, False])
def test_dpo(tmp_path, lora):
    folder = write_chat_model(tmp_path, UNENDING)
    trainer, model = trainer_of(trl.DPOTrainer, trl.DPOConfig, folder, PAIRS, lora, {"beta": 0.3})
    tokenize = functools.partial(data.tokenize_chat, data.load_tokenizer(folder))
    pairs = [
        {x: tokenize({"prompt": row["prompt"], "completion": row[x]})[0] for x in [*row][1:]}
        for row in PAIRS
    ]
    (batch,) = data.packing_loader(pairs, 3)
    for side in () if lora else batch.values():
        side["ref_log_probs"] = train.token_log_probs(models.from_pretrained(folder), side)
    theirs = next(iter(trainer.get_train_dataloader()))
    assert_same(trainer, theirs, model, functools.partial(train.dpo, beta=0.3), batch, folder)


@pytest.mark.parametrize(("lora", "is_stale"), [(True, False), (False, False), (True, True)])
def test_grpo(tmp_path, monkeypatch, lora, is_stale):
    """TRL samples the completions. Their rewards, advantages and batches are then our own."""

    def reward(prompts, completions, **_):
        return [float(at**2 % 5) for at in range(len(completions))]

    folder, rows = write_chat_model(tmp_path), [{"prompt": talk(x)} for x in ("Hi", "2+2=?")]
    shared = {"beta": 0.2, "temperature": 0.8}
    options = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 9}
    options |= {"shuffle_dataset": False, "generation_kwargs": {"eos_token_id": [256, *range(30)]}}
    trainer, model = trainer_of(
        trl.GRPOTrainer, trl.GRPOConfig, folder, rows, lora, options | shared, reward_funcs=reward
    )
    trainer.model.train()
    theirs = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    sampled = zip(theirs["completion_ids"].numpy(), theirs["completion_mask"].bool(), strict=True)
    completions = [tokens[is_real] for tokens, is_real in sampled]
    assert len({*map(len, completions)}) > 1
    monkeypatch.setattr(train.Rollout, "_sample", lambda *_: completions)
    tokenizer = data.load_tokenizer(folder)
    prompts = [{"input_ids": data.tokenize_prompt(tokenizer, row)} for row in rows]
    (batch,) = train.Rollout(tokenizer, reward, num_generations=3)(model, prompts, None)
    if is_stale:  # Far enough from the policy that some ratios are clipped.
        theirs["old_per_token_logps"] = theirs["ref_per_token_logps"] - 0.1
        cooled = train.next_token.TokenBatch.of("", batch).log_probs(
            nn.without_adapters(model), 0.8
        )
        batch["old_log_probs"] = cooled[:, :-1] - 0.1
    reference = None if lora else models.from_pretrained(folder)
    loss = functools.partial(train.grpo, reference=reference, **shared)
    assert_same(trainer, theirs, model, loss, batch, folder)
