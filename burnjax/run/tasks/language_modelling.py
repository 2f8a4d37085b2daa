"""Predicting each next token of a text."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax.core import InputError
from burnjax.run.tasks.base import Method, NamedMetric, Setup, Task
from burnjax.run.teacher import load_teacher
from burnjax.train._internal import Loss


class LanguageModelling(Task):
    name, default_metrics = "language_modelling", ("perplexity",)
    heads = ("causal_lm",)
    baseline_name = "the tokens' frequencies"
    options: ClassVar = {"teacher": None, "temperature": 1.0, "alpha": 1.0}

    def default_loss(self) -> Loss:
        return train.language_modelling

    def options_for(self, given: Any) -> Mapping[str, Any]:
        return self.options if given.teacher else {}

    def method(self, setup: Setup) -> Method:
        if (options := setup.options).teacher is None:
            return Method(self.default_loss())
        if self.preprocessing.tokenizer is None:
            raise InputError("train.teacher needs data.tokenizer, to compare the vocabularies.")
        teacher = load_teacher(options.teacher, self.preprocessing.text_tokenizer)
        keywords = {"teacher": teacher, "temperature": options.temperature, "alpha": options.alpha}
        loss = functools.partial(train.distillation, **keywords)
        return Method(loss, default_metrics=(), initial_metrics=["kl"])

    def _metrics(self) -> list[NamedMetric]:
        return [NamedMetric("perplexity", metrics.Perplexity)]

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        if self.preprocessing.tokenizer is None or self.preprocessing.vocab_size is None:
            return {}
        seen, held = (_token_counts(x, self.preprocessing.vocab_size) for x in (training, targets))
        return {"perplexity": math.exp(-held @ np.log((seen + 1) / (seen + 1).sum()) / held.sum())}

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "text to continue", ["causal_lm"]


def _token_counts(tokens: NDArray[Any], size: int) -> NDArray[Any]:
    chunks = np.array_split(tokens, len(tokens) // 2**22 + 1)  # They may not fit in memory.
    return np.asarray(sum(np.bincount(chunk, minlength=size) for chunk in chunks))
