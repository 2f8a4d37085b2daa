"""Entity-level scores of a tagger, as in named-entity recognition."""

import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from burnjax._utils.checks import check_choice
from burnjax.metrics.base import ratio
from burnjax.metrics.labels import ClassificationMetric

Score = Literal["f1", "precision", "recall"]

_TAG = re.compile(r"O|([BIELSU])(?:-(.+))?")


def are_entity_tags(tags: Sequence[str]) -> bool:
    return all(map(_TAG.fullmatch, tags)) and any(tag[0] in "BI" for tag in tags)


class EntityScore(ClassificationMetric):
    """Micro-averaged F1, precision or recall of whole entities, as CoNLL's scorer counts them.

    An entity is right if its type, its first word and its last word are. It takes
    `[batch, steps, tags]` logits and `[batch, steps]` targets. An `I-` tag that continues no entity
    starts one. Its name is that of the score.

    Args:
        tags: The name of each class: `O`, or a prefix and a type such as `B-PER`, in the IOB,
            IOBES or BILOU scheme.
        score: Which of the three it gives.
        pad_token: Steps with this target are skipped, such as a word's later tokens.

    >>> metric = metrics.EntityScore(["O", "B-PER", "I-PER"], "recall")
    >>> logits, targets = np.eye(3)[[[1, 0, 0, 1]]], np.array([[1, 2, 0, 1]])
    >>> metric.value(metric.measure(logits, targets, rows=np.array([True])))
    0.5
    """

    def __init__(
        self, tags: Sequence[str], score: Score = "f1", *, pad_token: int | None = -100
    ) -> None:
        check_choice("EntityScore", "score", score, get_args(Score))
        if not are_entity_tags(tags):
            raise ValueError(
                f"EntityScore got the tags {list(tags)!r:.80}, but expected O, and others such as "
                "B-PER and I-PER. For tags of single words, use Accuracy or FBeta."
            )
        self.name, self.tags = score, tuple(tags)
        super().__init__(len(tags), pad_token)

    def zeros(self) -> Array:
        return jnp.zeros(3, jnp.int32)

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        parts = self._read(predictions, targets, rows)
        return self._count(*(x.reshape(len(targets), -1, *x.shape[1:]) for x in parts))

    def _count(self, logits: Array, labels: Array, counted: Array) -> Array:
        order = jnp.argsort(~counted, 1, stable=True)
        outside = len(self.tags)  # Also for a NaN, which finds no entity.
        predicted = jnp.where(jnp.isnan(logits).any(2), outside, logits.argmax(2))
        found, true = (
            self._entities(jnp.take_along_axis(jnp.where(counted, x, outside), order, 1))
            for x in (predicted, labels)
        )
        is_right = (true[0] >= 0) & (found == true).all(0)
        return jnp.stack([is_right.sum(), (found[0] >= 0).sum(), (true[0] >= 0).sum()])

    def _entities(self, tags: Array) -> Array:
        """Return `[2, batch, steps]`: the type of the entity at its start or -1, and its end."""
        prefixes, names = np.array([(x[0], x[2:]) for x in (*self.tags, "O")]).T
        numbers = np.where(prefixes == "O", -1, np.unique(names, return_inverse=True)[1])
        is_open, follows = (jnp.asarray(np.isin(prefixes, [*x]))[tags] for x in ("BI", "IEL"))
        types = jnp.asarray(numbers)[tags]
        joins = is_open[:, :-1] & follows[:, 1:] & (types[:, :-1] == types[:, 1:])
        steps = tags.shape[1]
        ends = jnp.where(jnp.pad(joins, [(0, 0), (0, 1)]), steps, jnp.arange(steps)[None])
        starts = jnp.where(jnp.pad(joins, [(0, 0), (1, 0)]), -1, types)
        return jnp.stack([starts, lax.cummin(ends, 1, reverse=True)])

    def value(self, sums: Any) -> float:
        right, found, true = map(float, sums)
        counts = {"f1": (found + true) / 2, "precision": found, "recall": true}
        return ratio((right, counts[self.name] or bool(found + true)))
