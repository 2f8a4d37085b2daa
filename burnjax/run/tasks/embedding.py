"""Embedding the two sides of each pair close together, and apart from the batch's other rows."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from burnjax import data, metrics, ops, train
from burnjax.core import InputError
from burnjax.core.devices import to_numpy
from burnjax.run.examples import Example, full_batches, padded, width_for
from burnjax.run.tasks.base import NamedMetric
from burnjax.run.tasks.sequences import SequenceTask
from burnjax.train._internal import Loss

Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pair(Example):
    """A query's `input_ids` or an `image`, whose `labels` are the tokens of its text."""

    image: Path | None = None


class Embedding(SequenceTask):
    default_metrics = ("recall_at_1", "recall_at_10", "mrr")

    def _metrics(self) -> list[NamedMetric]:
        return [
            NamedMetric(
                "recall_at_10", lambda k: metrics.RecallAtK(int(k)), r"recall_at_([1-9]\d*)"
            ),
            NamedMetric("mrr", metrics.MeanReciprocalRank),
        ]

    def predictions(
        self, model: Any, examples: Sequence[Example], batch_size: int
    ) -> Iterator[list[float]]:
        found: dict[int, Any] = {}
        for places, some in full_batches(examples, batch_size, self.preprocessing.input_shape[0]):
            found |= dict(zip(places, to_numpy(_embed(model, self._inputs(some))), strict=False))
        for place, embedding in sorted(found.items()):
            if not np.isfinite(embedding).all():
                raise InputError(f"The embedding of item {place + 1} is not finite.")
            yield embedding.tolist()

    @abc.abstractmethod
    def _inputs(self, examples: Sequence[Any]) -> Batch:
        """Return the batch of the examples' first sides."""

    def _texts(self, rows: Sequence[Any], at_least: int = 1) -> Batch:
        own = self.preprocessing
        width = width_for(max(at_least, *map(len, rows)), own.input_shape[0])
        mask = padded([np.ones_like(row) for row in rows], 0, width)
        return {"input_ids": padded(rows, own.pad_token or 0, width), "attention_mask": mask}


@jax.jit
def _embed(model: Any, batch: Batch) -> Array:
    if "pixel_values" in batch:
        return ops.vector_normalize(model.encode_images(batch["pixel_values"]), 2, 1)
    tokens, mask = batch["input_ids"], batch.get("attention_mask")
    mask_pad = None if mask is None else mask == 0
    if hasattr(model, "encode_texts"):
        return ops.vector_normalize(model.encode_texts(tokens, mask_pad=mask_pad), 2, 1)
    embeddings: Array = model.embed(tokens, mask_pad=mask_pad)
    return embeddings


class TextEmbedding(Embedding):
    name = "text_embedding"

    def default_loss(self) -> Loss:
        return train.contrastive

    def fitting_heads(self, are_tokens: bool) -> tuple[str, list[str]]:
        return "pairs of texts to embed", ["none"]

    def collate(self, examples: Sequence[Example], widths: tuple[int, int] = (1, 1)) -> Batch:
        return {
            "query": self._texts([x.input_ids for x in examples], widths[0]),
            "document": self._texts([x.labels for x in examples], widths[1]),
        }

    def _inputs(self, examples: Sequence[Any]) -> Batch:
        return self._texts([x.input_ids for x in examples])


class Clip(Embedding):
    name, heads = "clip", ("contrastive",)

    def default_loss(self) -> Loss:
        return train.clip

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self._inputs(examples) | self._texts([x.labels for x in examples])

    def _inputs(self, examples: Sequence[Any]) -> Batch:
        if examples[0].image is None:
            return self._texts([x.input_ids for x in examples])
        processor = data.ImageProcessor(self.preprocessing.image_processor or {})
        return {"pixel_values": processor([x.image for x in examples])}


class Siglip(Clip):
    name, heads = "siglip", ("sigmoid_contrastive",)

    def default_loss(self) -> Loss:
        return train.siglip

    def _texts(self, rows: Sequence[Any], at_least: int = 1) -> Batch:
        """As in its pretraining, each text is padded in full, and the padding is not masked."""
        return {"input_ids": super()._texts(rows, self.preprocessing.input_shape[0])["input_ids"]}
