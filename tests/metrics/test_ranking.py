import functools
import re

import jax
import numpy as np
import pytest
from scipy.special import softmax

from burnjax import metrics
from tests.helpers import normal
from tests.metrics.helpers import figures, named


def areas(sklearn, kind, logits, scores, actual, **options):
    """Each average, as the metric gives it for the logits, and as scikit-learn for the scores."""
    exact = sklearn.roc_auc_score if kind is metrics.Auroc else sklearn.average_precision_score
    averages, targets = ("macro", "micro", "weighted"), actual if options else actual.argmax(1)
    chosen = named(**{each: kind(logits.shape[1], average=each, **options) for each in averages})
    scores = np.float64(scores)  # scikit-learn computes in the dtype of the scores.
    expected = {each: exact(actual, scores, average=each) for each in averages}
    return figures(chosen, logits, targets, batch=512), expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", [metrics.Auroc, metrics.AucPr])
def test_running_areas_are_exact_if_only_equal_scores_share_a_bin(sklearn, kind):
    actual = normal(2000, 3, seed=1) > [[0, 1, 2]]
    logits = (normal(2000, 3) + actual).round(1)
    found, expected = areas(sklearn, kind, logits, logits, actual, multilabel=True)
    assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "scale", "error"), [(4, 0.1, 2e-4), (4, 8, 2e-5), (200, 2, 1e-3), (200, 0.1, None)]
)
def test_the_bins_cost_what_the_manual_says_or_warn(sklearn, capsys, classes, scale, error):
    rng = np.random.default_rng(0)
    actual = np.eye(classes)[rng.choice(classes, 5000, p=softmax(np.linspace(0, 1, classes)))]
    logits = np.float32(scale * (normal(5000, classes) + 2 * actual))
    found, expected = areas(sklearn, metrics.AucPr, logits, softmax(np.float64(logits), 1), actual)
    bounds = re.findall(r"off by up to (\d\.\d+)", capsys.readouterr().err)
    assert bool(bounds) == (error is None)
    assert found == pytest.approx(expected, abs=error or float(min(bounds)))


def test_average_precision_is_of_the_positive_class():
    logits, targets = np.float32([[0, 4], [0, 3], [0, 2], [0, 1]]), np.array([1, 0, 0, 1])
    zero, one = (metrics.AucPr(2, average="binary", pos_label=each) for each in (0, 1))
    found = figures(named(zero=zero, one=one, both=metrics.AucPr(2)), logits, targets)
    assert found == pytest.approx({"zero": 7 / 12, "one": 9 / 12, "both": 8 / 12})


def test_tied_rows_share_a_precision_and_a_warning_bounds_any_order(capsys):
    # One label has no positive row. The other's highest bin has one of each kind, and the next
    # has two positives and a negative.
    sums = np.array([[[5, 0, 0], [0, 0, 0]], [[3, 1, 1], [0, 2, 1]]])
    area = metrics.AucPr(2, multilabel=True)._running.value(sums)
    assert area == pytest.approx((1 / 2 + 2 * 3 / 5) / 3)
    bound = re.search(r"off by up to (\d\.\d+)", capsys.readouterr().err)
    assert float(bound[1]) == pytest.approx((1 + 2 * 3 / 4) / 3 - area, abs=5e-4)

    # Here the worst order matters: a thousand positives, behind the one negative of their bin.
    assert (
        metrics.AucPr(1, multilabel=True)._running.value(np.array([[[1], [1000]]])) == 1000 / 1001
    )
    assert capsys.readouterr().err == ""
    area = metrics.AucPr(1, multilabel=True)._running.value(np.array([[[1], [9]]]))
    bound = re.search(r"off by up to (\d\.\d+)", capsys.readouterr().err)
    worst = np.mean([rank / (rank + 1) for rank in range(1, 10)])
    assert float(bound[1]) == pytest.approx(area - worst, abs=5e-4)


@pytest.mark.parametrize("kind", [metrics.Auroc, metrics.AucPr])
@pytest.mark.parametrize("rows", [7, 10, 49])
def test_a_perfect_ranking_scores_exactly_one(kind, rows):
    metric, targets = kind(1, multilabel=True), np.repeat([0, 1], rows)
    assert metric._running.value(np.repeat(np.eye(2, dtype=int), rows, 1)[None]) == 1
    assert (
        metric.value((np.arange(2 * rows)[:, None], targets[:, None], np.ones((2 * rows, 1)))) == 1
    )


def exactly(metric, logits, targets):
    """In two batches, of which the second has a row of padding."""
    half, rows = len(targets) // 2, np.arange(len(targets) + 1) < len(targets)
    arrays = np.concatenate([logits, logits[:1]]), np.concatenate([targets, targets[:1]]), rows
    batches = [
        metric.measure(*(x[part] for x in arrays)) for part in (slice(half), slice(half, None))
    ]
    return metric.value(functools.reduce(metric.merge, batches, metric.zeros()))


@pytest.mark.parametrize("kind", [metrics.Auroc, metrics.AucPr])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_a_metric_that_is_called_directly_is_exact(sklearn, capsys, kind, average):
    exact = sklearn.roc_auc_score if kind is metrics.Auroc else sklearn.average_precision_score
    targets = np.random.default_rng(0).choice(3, 301, p=[0.6, 0.3, 0.1])
    actual = np.eye(3)[targets]
    close = np.float32(-6 + 0.001 * (normal(301, 3) + actual))
    for logits in (close, np.float32((normal(301, 3) + actual).round())):
        found = exactly(kind(3, average=average, multilabel=True), logits, actual)
        assert found == pytest.approx(exact(actual, np.float64(logits), average=average), rel=1e-12)
    logits = close + np.float32([[9, 0, 0]])
    expected = exact(actual, softmax(np.float64(logits), 1), average=average)
    assert exactly(kind(3, average=average), logits, targets) == pytest.approx(expected, rel=1e-12)
    assert capsys.readouterr().err == ""


def test_an_exact_area_takes_a_nan_as_wrong_and_needs_a_positive_row():
    metric = metrics.Auroc(2, average="binary")
    logits = np.float32([[0, 900], [0, 901], [np.nan, 0], [0, 902], [0, np.inf]])
    assert exactly(metric, logits, np.array([0, 1, 1, 0, 1])) == 3 / 6
    assert np.isnan(exactly(metric, logits, np.zeros(5, int)))
    assert np.isnan(metric.value(metric.zeros()))


def test_scores_that_were_added_are_refused():
    metric = metrics.Auroc(2)
    scores = metric.measure(normal(4, 2), np.arange(4) % 2, np.ones(4, bool))
    with pytest.raises(ValueError, match="Combine them with its merge"):
        metric.value(jax.tree.map(np.add, scores, scores))
