import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from burnjax import metrics
from burnjax.metrics.accumulator import Totals
from burnjax.metrics.labels import batch_sums
from burnjax.metrics.loss import Mean
from burnjax.testing.assertions import compiled
from tests.helpers import normal
from tests.metrics.helpers import figures


def test_accuracy_ignores_batching_and_padding():
    accuracy = metrics.Accuracy(pad_token=0)
    sums = accuracy.zeros()
    for predicted, targets in (([1, 2, 2], [1, 0, 0]), ([1, 1, 2], [2, 2, 2]), ([1, 1], [1, 1])):
        rows = jnp.array([True, False] if len(targets) == 2 else [True] * 3)
        sums += accuracy.measure(jax.nn.one_hot(jnp.array(predicted), 3), jnp.array(targets), rows)
    assert accuracy.value(sums) == 0.6


def test_nan_scores_are_never_right():
    sums = metrics.Accuracy().measure(jnp.full((1, 2), jnp.nan), jnp.array([0]), jnp.array([True]))
    assert metrics.Accuracy().value(sums) == 0


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\[4, 3\] and targets of int32\[4, 1\]"):
        metrics.Accuracy().measure(jnp.ones((4, 3)), jnp.ones((4, 1), int), jnp.ones(4, bool))


@pytest.mark.parametrize(
    ("classes", "average"), [(2, "binary"), (5, "macro"), (5, "micro"), (5, "weighted")]
)
def test_classification_agrees_with_scikit_learn(sklearn, classes, average):
    targets = np.random.default_rng(0).integers(0, min(classes, 3), 500)
    logits = normal(500, classes) + np.eye(classes, dtype=np.float32)[targets]
    logits[:, 4:] -= 99  # Class 3 is never a target, and class 4 never occurs.
    answers, options = logits.argmax(1), {"average": average, "zero_division": 0}
    chosen = [
        metrics.Accuracy(),
        metrics.ConfusionMatrix(classes),
        metrics.Precision(classes, average=average),
        metrics.Recall(classes, average=average),
        metrics.FBeta(classes, 0.5, average=average),
    ]
    found = figures(chosen, logits, targets)
    matrix = sklearn.confusion_matrix(targets, answers, labels=range(classes))
    assert found.pop("confusion_matrix") == matrix.tolist()
    expected = {
        "accuracy": sklearn.accuracy_score(targets, answers),
        "precision": sklearn.precision_score(targets, answers, **options),
        "recall": sklearn.recall_score(targets, answers, **options),
        "f0.5": sklearn.fbeta_score(targets, answers, beta=0.5, **options),
    }
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("scale", [0.1, 1, 8])
def test_ranking_agrees_with_scikit_learn(sklearn, scale):
    targets = np.random.default_rng(0).integers(0, 4, 500)
    logits = scale * (normal(500, 4) + np.eye(4, dtype=np.float32)[targets])
    odds = np.exp(logits.astype(np.float64))
    found = figures([metrics.TopKAccuracy(2), metrics.Auroc(4)], logits, targets)
    assert found["top_2_accuracy"] == sklearn.top_k_accuracy_score(targets, logits, k=2)
    area = sklearn.roc_auc_score(targets, odds / odds.sum(1, keepdims=True), multi_class="ovr")
    assert found["auroc"] == pytest.approx(area, abs=1e-4)


@pytest.mark.parametrize(("shape", "offset"), [((500,), 0), ((500,), 1e6), ((500, 3), -1e3)])
def test_regression_agrees_with_scikit_learn(sklearn, shape, offset):
    targets = np.sort(normal(*shape), 0) + np.float32(offset)
    predictions = targets + normal(*shape, seed=1) / 2
    found = figures([metrics.Mae(), metrics.Rmse(), metrics.R2(*shape[1:])], predictions, targets)
    pair = targets.astype(np.float64), predictions.astype(np.float64)
    expected = {
        "mae": sklearn.mean_absolute_error(*pair),
        "rmse": sklearn.mean_squared_error(*pair) ** 0.5,
        "r2": sklearn.r2_score(*pair),
    }
    assert found == pytest.approx(expected, rel=1e-6)


def test_perplexity_weights_rows_by_their_tokens():
    found = figures([metrics.Perplexity()], np.log(np.float32([2, 16])), np.array([2, 1]))
    assert found["perplexity"] == pytest.approx(4)


def test_totals_count_past_what_32_bits_hold():
    chosen = [metrics.Accuracy(), Mean("loss")]
    sums = {"accuracy": jnp.array([1, 2**23 + 1]), "loss": jnp.array([0.1, 1])}
    totals = jax.lax.fori_loop(0, 10**6, lambda _, t: t.add(chosen, sums), Totals.start(chosen))
    expected = {"accuracy": 1 / (2**23 + 1), "loss": float(np.float32(0.1))}
    assert totals.compute(chosen) == pytest.approx(expected, rel=1e-9)


def test_a_metric_of_your_own_may_merge_in_its_own_way():
    class WorstError(metrics.Metric):
        name = "worst"

        def zeros(self):
            return 0.0

        def measure(self, predictions, targets, rows):
            return jnp.where(rows, abs(predictions - targets), 0).max()

        def merge(self, total, new):
            return jnp.maximum(total, new)

        def value(self, sums):
            return sums

    assert figures([WorstError()], normal(200), np.zeros(200)) == {"worst": abs(normal(200)).max()}


@pytest.mark.parametrize(
    ("metric", "expected"),
    [(metrics.Recall, 0.875), (metrics.Precision, 1.0), (metrics.FBeta, (1 + 6 / 7) / 2)],
)
def test_the_padding_is_no_class_of_a_macro_average(metric, expected):
    targets, answers = np.array([0, 0, 1, 1, 2, 2, 2, 2]), np.array([1, 0, 1, 1, 2, 2, 2, 0])
    metric = metric(3, pad_token=0)
    sums = metric.measure(np.eye(3)[answers], targets, np.ones(8, bool))
    assert metric.value(np.asarray(sums)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("offsets", "is_told_apart"),
    [((0, 0), True), ((1500, 1500), True), ((0, 900), False), ((0, 1500), False)],
)
def test_the_running_auroc_is_right_or_warns(sklearn, capsys, offsets, is_told_apart):
    targets = np.arange(200) % 2
    logits = np.float32(np.stack([0 * targets, 0.3 * targets + 0.2 * normal(200)], 1) + offsets)
    metric = metrics.Auroc(2)._running
    found = metric.value(np.asarray(metric.measure(logits, targets, np.ones(200, bool))))
    error = abs(found - sklearn.roc_auc_score(targets, logits[:, 1]))
    warning = re.search(r"up to (\d\.\d+), since its bins", capsys.readouterr().err)
    assert (warning is None) == is_told_apart
    assert error <= (1e-3 if is_told_apart else float(warning[1]))


@pytest.mark.parametrize("metric", [metrics.Auroc(200), metrics.ConfusionMatrix(200)])
def test_a_large_histogram_is_updated_in_place_and_exactly(metric):
    logits, targets = np.tile(normal(4, 200), (3, 1)), np.tile([0, 7, 200, -1], 3)
    logits[1, 1], rows = np.nan, np.arange(12) != 4

    def add(totals, *batch):
        return totals.add([metric], {metric.name: batch_sums(metric, *batch)})

    # The stored shapes are those of the first release. From 2**24, a float32 no longer counts by 1.
    shape = (200, 2, 2048) if metric.name == "auroc" else (200, 200)
    totals = Totals(*({metric.name: jax.device_put(np.full(shape, x, "f"))} for x in (2**24, 1)))
    step = jax.jit(add, donate_argnums=0).lower(totals, logits, targets, rows).compile()
    assert step.memory_analysis().temp_size_in_bytes < np.prod(shape)
    totals = step(step(totals, logits, targets, rows), logits, targets, rows)
    counts = np.float64(totals.rounded[metric.name]) + np.asarray(totals.dropped[metric.name])
    once = np.asarray(compiled(metric._running.measure)(logits, targets, rows))
    np.testing.assert_array_equal(counts - 2**24 - 1, 2 * once)
