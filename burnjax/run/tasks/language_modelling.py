"""Predicting each next token of a text."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax.run.tasks.base import NamedMetric, Task
from burnjax.train._internal import Loss


class LanguageModelling(Task):
    name, default_metrics = "language_modelling", ("perplexity",)
    heads = ("causal_lm",)
    baseline_name = "the tokens' frequencies"

    def default_loss(self) -> Loss:
        return train.language_modelling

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
