"""The contrastive losses and the retrieval metrics, against their definitions."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_expit, logsumexp

import burnjax as bj
from burnjax import data, metrics, train
from burnjax.metrics import retrieval
from burnjax.testing.assertions import compiled
from tests.helpers import normal

# A repeated query, a repeated document, and a repeated pair.
QUERIES, DOCUMENTS = np.array([0, 0, 1, 2, 3, 3]), np.array([4, 5, 5, 6, 7, 7])
TABLE = normal(40, 5)
UNIT = TABLE / np.linalg.norm(TABLE, axis=1)[:, None]


class Lookup(bj.Module):
    """Embeds a text as its first token's row, and an image as that of its first pixel."""

    table: bj.Param

    def embed(self, tokens, *, mask_pad=None):
        return self.table.value[tokens[:, 0]]

    encode_texts = embed

    def encode_images(self, images):
        return self.table.value[images[:, 0, 0, 0].astype(int)]

    def logits(self, images, texts):
        images, texts = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (images, texts))
        return 20 * images @ texts.T


def texts(numbers):
    """Equal texts have different tokens in their padding."""
    tokens = np.stack([numbers, np.arange(len(numbers))], 1)
    return {"input_ids": tokens, "attention_mask": np.tile([1, 0], (len(numbers), 1))}


def batch_for(loss, queries, documents):
    if loss == "contrastive":
        return {"query": texts(queries), "document": texts(documents)}
    return {
        "pixel_values": np.tile(np.float32(queries)[:, None, None, None], (1, 1, 2, 2))
    } | texts(documents)


def by_definition(loss):
    logits, pairs = 20 * UNIT[QUERIES] @ UNIT[DOCUMENTS].T, {*zip(QUERIES, DOCUMENTS, strict=True)}
    is_negative = np.array([[(x, y) not in pairs for y in DOCUMENTS] for x in QUERIES])
    if loss == "siglip":
        return -log_expit(np.diag(logits)) - (log_expit(-logits) * is_negative).sum(1)
    by_query, by_document = (
        logsumexp(logits, axis, is_negative + np.eye(6)) - np.diag(logits) for axis in (1, 0)
    )
    return by_query if loss == "contrastive" else (by_query + by_document) / 2


@pytest.mark.parametrize("loss", ["contrastive", "clip", "siglip"])
def test_neither_duplicates_nor_padding_rows_are_negatives(loss):
    # The rows that pad the batch would make a pair of query 2 and document 4, and add document 8.
    batch = batch_for(loss, np.append(QUERIES, [2, 9]), np.append(DOCUMENTS, [4, 8]))
    rows, model = np.arange(8) < 6, Lookup(bj.Param(TABLE))
    output, _ = compiled(lambda x: bj.apply(getattr(train, loss), model, x, rows=rows))(batch)
    np.testing.assert_allclose(output.loss[:6], by_definition(loss), rtol=1e-5, atol=1e-5)
    assert np.isfinite(output.loss).all()


def test_the_order_of_a_texts_tokens_tells_it_from_another():
    tokens = np.array([[1, 2, 3], [1, 3, 2]])
    batch = {"query": texts(np.array([4, 5])), "document": {"input_ids": tokens}}
    losses = compiled(train.contrastive)(Lookup(bj.Param(TABLE)), batch).loss
    np.testing.assert_allclose(losses, np.log([2, 2]), rtol=1e-5)


def test_a_wrong_batch_or_model_is_named():
    with pytest.raises(TypeError, match=r"keys \['anchor'\], but expected .*'query', 'document'"):
        train.contrastive(Lookup(bj.Param(TABLE)), {"anchor": 1})
    with pytest.raises(TypeError, match="expected a model with encode_images"):
        train.clip(bj.nn.Relu(), {})


def ranks_of(queries, documents):
    ranks = []
    for query in set(queries):
        ranked = sorted(set(documents), key=lambda x: -UNIT[query] @ UNIT[x])
        ranks.append(1 + min(map(ranked.index, documents[queries == query])))
    return np.array(ranks)


def test_an_evaluation_ranks_the_documents_of_all_its_batches(monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK_SIZE", 50)
    queries, documents = np.random.default_rng(0).integers([0, 20], [20, 40], (23, 2)).T
    loader = data.DataLoader(
        data.ArrayDataset(queries, documents), 5, transform=lambda x: batch_for("contrastive", *x)
    )
    chosen = [metrics.RecallAtK(3), metrics.MeanReciprocalRank()]
    learner = train.Learner(train.contrastive, optax.identity(), metrics=chosen, pad_batches=True)
    scores, ranks = learner.evaluate(Lookup(bj.Param(TABLE)), loader), ranks_of(queries, documents)
    assert scores["recall_at_3"] == pytest.approx(np.mean(ranks <= 3))
    assert scores["mrr"] == pytest.approx(np.mean(1 / ranks))


def test_training_ranks_the_real_documents_of_a_batch():
    ids = np.stack([np.append(QUERIES, 9), np.append(DOCUMENTS, 0)], 1)
    running = metrics.MeanReciprocalRank()._running
    sums = compiled(running.measure)(UNIT[ids], ids, np.arange(7) < 6)
    assert running.value(sums) == pytest.approx(np.mean(1 / ranks_of(QUERIES, DOCUMENTS)))


def test_a_model_that_embeds_all_texts_alike_retrieves_none():
    metric, ids = metrics.RecallAtK(1), np.arange(8).reshape(4, 2)
    assert metric.value(metric.measure(np.ones((4, 2, 3)), ids, np.ones(4, bool))) == 0
