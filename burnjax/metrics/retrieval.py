"""Retrieval: how highly each query ranks its own documents, among those of all the rows."""

import abc
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax._utils.checks import integer
from burnjax.metrics.base import Metric, Ratio, RowMetric

_BLOCK_SIZE = 2**24  # So many similarities are computed at a time.


def are_equal(ids: Array) -> Array:
    """Compare each row of `[batch, ...]` ids with each other."""
    flat = ids.reshape(len(ids), -1)
    return (flat[:, None] == flat[None]).all(2)


def are_paired(ids: Array, rows: Array) -> Array:
    """Return whether any real row pairs the query of row `i` with the document of row `j`."""
    queries, documents = (are_equal(ids[:, side]) & rows[None] for side in (0, 1))
    return queries.astype(jnp.float32) @ documents.T.astype(jnp.float32) > 0


class Pairs(NamedTuple):
    embeddings: Any  # [rows, 2, width]
    ids: Any  # [rows, 2, ...]
    rows: Any

    def on_host(self) -> "Pairs":
        return Pairs(*(np.asarray(x)[np.asarray(self.rows)] for x in self))


class _Retrieval(RowMetric):
    higher_is_better = True

    @abc.abstractmethod
    def _score(self, ranks: Any) -> Any: ...

    @property
    def _running(self) -> Metric:
        return _InBatch(self)

    def zeros(self) -> Pairs:
        return Pairs(np.zeros((0, 2, 0), np.float32), np.zeros((0, 2), int), np.zeros(0, bool))

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Pairs:
        if predictions.ndim != 3 or {predictions.shape[:2], targets.shape[:2]} != {(len(rows), 2)}:
            raise ValueError(
                f"{type(self).__name__} got predictions of shape {predictions.shape} and targets "
                f"of {targets.shape}, but expected (batch, 2, width) embeddings of the queries "
                "and the documents, and their (batch, 2) ids, as train.contrastive returns them."
            )
        return Pairs(predictions.astype(jnp.float32), targets, rows)

    def value(self, sums: Any) -> float:
        embeddings, ids, _ = Pairs(*sums).on_host()
        if not len(ids) or not np.isfinite(embeddings).all():
            return math.nan
        return float(np.mean(self._score(_ranks(embeddings, ids))))


def _ranks(embeddings: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
    """Return where each distinct query has its first own document. It loses each tie."""
    (firsts, query_of), (others, document_of) = (
        np.unique(ids[:, side], True, True, axis=0)[1:] for side in (0, 1)
    )
    queries, documents = embeddings[firsts, 0], embeddings[others, 1]
    size, ranks = max(_BLOCK_SIZE // len(documents), 1), []
    for start in range(0, len(queries), size):
        scores = queries[start : start + size] @ documents.T
        is_own, in_block = np.zeros(scores.shape, bool), query_of // size == start // size
        is_own[query_of[in_block] - start, document_of[in_block]] = True
        best = scores.max(1, keepdims=True, where=is_own, initial=-np.inf)
        ranks.append(1 + ((scores >= best) & ~is_own).sum(1))
    return np.concatenate(ranks)


class _InBatch(Ratio):
    """The figure in training, where a query is ranked only among the documents of its batch."""

    def __init__(self, exact: _Retrieval) -> None:
        self.name, self._exact = exact.name, exact

    def measure(self, predictions: Array, targets: Array, rows: Array) -> Array:
        embeddings, ids, _ = self._exact.measure(predictions, targets, rows)
        scores, is_own = embeddings[:, 0] @ embeddings[:, 1].T, are_paired(ids, rows)
        queries, documents = (
            rows & ~jnp.tril(are_equal(ids[:, side]) & rows[None], -1).any(1) for side in (0, 1)
        )
        best = jnp.where(is_own, scores, -jnp.inf).max(1, keepdims=True)
        ranks = 1 + (~(scores < best) & ~is_own & documents[None]).sum(1)
        return jnp.stack([jnp.where(queries, self._exact._score(ranks), 0.0).sum(), queries.sum()])


class RecallAtK(_Retrieval):
    """The share of queries that have one of their own documents among the `k` most similar.

    Its name is `recall_at_k`. The predictions are `[batch, 2, width]` embeddings of each row's
    query and document, whose dot product ranks them. The targets are their `[batch, 2]` ids, by
    which a repeated query or document counts once. The contrastive losses return both.

    An evaluation ranks the documents of all its batches, and training only those of each batch.

    >>> embeddings, ids = np.array([[[1.0], [2.0]], [[1.0], [3.0]]]), np.array([[0, 0], [1, 1]])
    >>> metric = metrics.RecallAtK(1)
    >>> metric.value(metric.measure(embeddings, ids, np.array([True, True])))
    0.5
    """

    def __init__(self, k: int = 1) -> None:
        self.k = integer("RecallAtK", "k", k, minimum=1)
        self.name = f"recall_at_{self.k}"

    def _score(self, ranks: Any) -> Any:
        return ranks <= self.k


class MeanReciprocalRank(_Retrieval):
    """MRR: the mean of `1 / rank` of each query's best own document. See `RecallAtK`."""

    name = "mrr"

    def _score(self, ranks: Any) -> Any:
        return 1 / ranks
