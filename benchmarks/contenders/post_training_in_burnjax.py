"""Post-training in burnjax. A call of `step` is one pass over the rows."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.contenders.repeated import Repeated
from burnjax import data, models, nn, optim, train
from burnjax._utils.hub_library import hide_pytorch_from_transformers


def _start(name: str, loss: Callable[..., Any]) -> tuple[Any, train.Step, train.TrainState]:
    hide_pytorch_from_transformers()  # As the command does.
    model, rank = models.from_pretrained(name), workloads.POST_TRAINING_RANK
    model = nn.apply_lora(model, rank, key=jax.random.key(0), pattern="blocks.*")
    step = train.Step(loss, optim.AdamWConfig().init(1e-6))
    return data.load_tokenizer(name), step, step.init(model)


def _passes(step: train.Step, state: Any, examples: list[Any], batch_size: int) -> Repeated:
    loader, jitted = data.packing_loader(examples, batch_size), jax.jit(step, donate_argnums=0)

    def one_pass() -> float:
        nonlocal state
        for batch in loader:
            state, report = jitted(state, batch)
            loss = report.loss.item()
        return loss

    return Repeated(one_pass)


def chat(name: str, rows: list[dict], batch_size: int) -> Repeated:
    tokenizer, step, state = _start(name, train.language_modelling)
    return _passes(step, state, [data.tokenize_chat(tokenizer, x)[0] for x in rows], batch_size)


def dpo(name: str, rows: list[dict], batch_size: int) -> Repeated:
    tokenizer, step, state = _start(name, train.dpo)

    def side(row: dict, name: str) -> Any:
        return data.tokenize_chat(tokenizer, {"prompt": row["prompt"], "completion": row[name]})[0]

    pairs = [{name: side(row, name) for name in ("chosen", "rejected")} for row in rows]
    return _passes(step, state, pairs, batch_size)


def grpo(name: str, rows: list[dict], batch_size: int) -> Repeated:
    tokenizer, step, state = _start(name, functools.partial(train.grpo, beta=workloads.KL_WEIGHT))
    sizes = {"max_new_tokens": workloads.NEW_TOKENS, "num_generations": workloads.GROUP_SIZE}
    rollout, seeds = train.Rollout(tokenizer, workloads.brevity, **sizes), itertools.count()
    prompts = [{"input_ids": data.tokenize_prompt(tokenizer, row)} for row in rows]
    accumulate, update = (jax.jit(x, donate_argnums=0) for x in (step.accumulate, step.update))
    warnings.filterwarnings("ignore", "Some donated buffers")  # The gradient's, after an update.

    def one_step() -> float:
        nonlocal state
        for batch in rollout(state.model, prompts, jax.random.key(next(seeds))):
            state = accumulate(state, batch)
        state, report = update(state)
        return float(np.asarray(report.extras["length"]))

    return Repeated(one_step)
