"""What the tasks share whose answer is a sequence: a text, or a tag for each word."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from burnjax import metrics, train
from burnjax.run.examples import Example
from burnjax.run.tasks.base import NamedMetric, Task
from burnjax.train._internal import Loss


class SequenceTask(Task):
    """Its datasets are lists of `Example`, and its batches are transformers' dicts."""

    @abc.abstractmethod
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Return a batch for the loss."""

    @abc.abstractmethod
    def predictions(
        self, model: Any, examples: Sequence[Example], batch_size: int
    ) -> Iterator[Any]:
        """Yield each example's answer, in order."""


class Generating(SequenceTask):
    """It trains by teacher forcing, and is scored at the end by the texts that it generates."""

    options: ClassVar[Mapping[str, Any]] = {"num_beams": None}

    def default_loss(self) -> Loss:
        return train.seq2seq

    def _metrics(self) -> list[NamedMetric]:
        return [NamedMetric("perplexity", metrics.Perplexity)]

    def generated_scores(self, model: Any, dataset: Any, options: Any) -> dict[str, float]:
        model = self.for_inference(model, options)
        texts = list(self.predictions(model, dataset, options.batch_size))
        return self._scores(texts, [example.target for example in dataset])

    @abc.abstractmethod
    def _scores(self, predictions: list[str], targets: list[str]) -> dict[str, float]: ...
