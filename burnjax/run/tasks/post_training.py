"""Chat tuning, DPO and GRPO, as a run sets them up."""

import dataclasses
import functools
import inspect
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from burnjax import data, train
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data._internal import only_item
from burnjax.nn._internal import has_lora
from burnjax.run import plugins
from burnjax.run.tasks.base import Method, NamedMetric, Setup, Task
from burnjax.run.tasks.language_modelling import LanguageModelling
from burnjax.train._internal import REFERENCE_KEY, Loss, predictions, reference_output


def _defaults(function: Any, *names: str) -> dict[str, Any]:
    return {name: inspect.signature(function).parameters[name].default for name in names}


class Chat(LanguageModelling):
    name = "chat"

    def method(self, setup: Setup) -> Method:
        method = super().method(setup)
        return method._replace(initial_metrics=method.initial_metrics or ["perplexity"])

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "conversations", ["causal_lm"]


class _Alignment(Task):
    heads = ("causal_lm",)

    def _metrics(self) -> list[NamedMetric]:
        return []

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "prompts to answer", ["causal_lm"]


class Dpo(_Alignment):
    name, options = "dpo", _defaults(train.dpo, "beta")

    def default_loss(self) -> Loss:
        return train.dpo

    def method(self, setup: Setup) -> Method:
        if not setup.options.beta:
            raise InputError("train.beta is 0, but DPO needs a positive one, such as 0.1.")
        loss = functools.partial(train.dpo, beta=setup.options.beta)
        if has_lora(setup.model):
            return Method(loss)
        return Method(loss, with_facts=functools.partial(_with_reference, setup))


def _with_reference(setup: Setup, loaders: dict[str, Any]) -> dict[str, Any]:
    """Add the initial model's log-probabilities to each batch, so that it need not be kept."""
    logger.info("Computing the reference's log-probabilities.")
    found = predictions(reference_output, setup.initial_model(), setup.options, loaders.values())

    def extended(loader: data.DataLoader, log_probs: list[Any]) -> data.DataLoader:
        def batch_at(index: int) -> dict[str, Any]:
            sides = loader.dataset[index].items()
            return {x: side | {REFERENCE_KEY: log_probs[index][x]} for x, side in sides}

        batches = data.MapperDataset(np.arange(len(log_probs)), batch_at)
        return dataclasses.replace(loader, dataset=batches, batcher=only_item)

    return {name: extended(x, own) for (name, x), own in zip(loaders.items(), found, strict=True)}


class Grpo(_Alignment):
    name = "grpo"
    options: ClassVar = {
        "reward": None,
        "monitor": "reward",
        **_defaults(train.grpo, "beta"),
        **_defaults(train.Rollout, "max_new_tokens", "num_generations", "temperature"),
    }

    def default_loss(self) -> Loss:
        return train.grpo

    def method(self, setup: Setup) -> Method:
        options = setup.options
        if not options.reward:
            raise InputError(
                "GRPO needs train.reward, as 'package.module:function'. It is called as "
                "function(prompts, completions, **columns), and returns a number for each."
            )
        names = [options.reward] if isinstance(options.reward, str) else options.reward
        rollout = train.Rollout(
            self.preprocessing.text_tokenizer,
            [plugins.load_function("train.reward", name) for name in names],
            max_new_tokens=options.max_new_tokens,
            num_generations=options.num_generations,
            temperature=options.temperature,
        )
        keywords = {"beta": options.beta, "temperature": options.temperature}
        if options.beta and not has_lora(setup.model):
            keywords["reference"] = setup.initial_model().map(lambda _, x: jnp.copy(x))
        loss = functools.partial(train.grpo, **keywords)
        return Method(loss, rollout, initial_metrics=["reward", "length"])
