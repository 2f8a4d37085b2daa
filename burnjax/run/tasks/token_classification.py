"""Predicting a tag for each word."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax._utils.packing import IGNORED_LABEL
from burnjax.core import InputError
from burnjax.core.devices import to_numpy
from burnjax.metrics._internal import are_entity_tags
from burnjax.run.examples import Example, full_batches, padded, token_batch
from burnjax.run.tasks.base import NamedMetric
from burnjax.run.tasks.classes import metrics_by_class
from burnjax.run.tasks.sequences import SequenceTask
from burnjax.train._internal import Loss

_ENTITY_SCORES = ("f1", "precision", "recall")


class TokenClassification(SequenceTask):
    name, heads, has_targets = "token_classification", ("token_classification",), True
    baseline_name = "always the commonest tag"
    problem_type = "single_label_classification"

    @property
    def default_metrics(self) -> Sequence[str]:  # type: ignore[override]
        return (*_ENTITY_SCORES * are_entity_tags(self.preprocessing.classes), "accuracy")

    def default_loss(self) -> Loss:
        return train.classification

    def _metrics(self) -> list[NamedMetric]:
        tags = self.preprocessing.classes
        of_entities = NamedMetric(
            "f1", lambda x: metrics.EntityScore(tags, x), r"(f1|precision|recall)"
        )
        return [
            NamedMetric("accuracy", metrics.Accuracy),
            *([of_entities] if are_entity_tags(tags) else metrics_by_class(len(tags))),
            NamedMetric("confusion_matrix", lambda: metrics.ConfusionMatrix(len(tags))),
        ]

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        return {"accuracy": float(np.mean(targets == np.bincount(training).argmax()))}

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "words with tags", ["token_classification"]

    def d_output(self) -> int:
        return len(self.preprocessing.classes)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        own = self.preprocessing
        batch = token_batch(examples, own.pad_token, own.input_shape[0])
        width = batch["input_ids"].shape[1]
        return batch | {"labels": padded([x.labels for x in examples], IGNORED_LABEL, width)}

    def predictions(
        self, model: Any, examples: Sequence[Example], batch_size: int
    ) -> Iterator[list[str]]:
        own, found = self.preprocessing, dict[int, Any]()
        for places, some in full_batches(examples, batch_size, own.input_shape[0]):
            tokens, mask = token_batch(some, own.pad_token, own.input_shape[0]).values()
            if np.isnan(logits := to_numpy(_logits(model, tokens, mask == 0))).any():
                raise InputError("The model's output is not finite. Check its weights.")
            found |= dict(zip(places, logits.argmax(2), strict=False))
        commonest = own.classes[np.argmax(own.class_counts)]  # For a word without any token.
        for place, example in enumerate(examples):
            starts = example.word_starts
            yield [commonest if at < 0 else own.classes[found[place][at]] for at in starts]


@jax.jit
def _logits(model: Any, tokens: jax.Array, mask_pad: jax.Array) -> Any:
    return model(tokens, mask_pad=mask_pad)
