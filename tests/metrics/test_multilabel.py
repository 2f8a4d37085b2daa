import numpy as np
import pytest
from scipy.special import expit

from burnjax import metrics
from tests.helpers import normal
from tests.metrics.helpers import figures, named, trace

TARGETS = normal(500, 4, seed=1) > [[-0.5, 0, 0.5, 1.5]]
LOGITS = normal(500, 4) + TARGETS - np.float32([[0.5, 0, 1, 2]])


def averaged(labels, average, threshold=0.5, **options):
    options |= {"average": average, "multilabel": True}
    return [
        metrics.Precision(labels, threshold=threshold, **options),
        metrics.Recall(labels, threshold=threshold, **options),
        metrics.FBeta(labels, 2, threshold=threshold, **options),
        metrics.Auroc(labels, **options),
        metrics.AucPr(labels, **options),
    ]


@pytest.mark.parametrize(
    ("average", "threshold", "dtype"),
    [
        ("macro", 0.5, np.float32),
        pytest.param("micro", 0.3, bool, marks=pytest.mark.slow),
        pytest.param("weighted", 0.8, np.uint8, marks=pytest.mark.slow),
    ],
)
def test_several_labels_a_row_agree_with_scikit_learn(sklearn, average, threshold, dtype):
    answers, options = expit(LOGITS) > threshold, {"average": average, "zero_division": 0}
    chosen = [
        *averaged(4, average, threshold),
        metrics.Accuracy(multilabel=True, threshold=threshold),
        metrics.HammingScore(threshold, sigmoid=True),
        metrics.ConfusionMatrix(4, multilabel=True, threshold=threshold),
    ]
    found = figures(chosen, LOGITS, TARGETS.astype(dtype))
    matrices = sklearn.multilabel_confusion_matrix(TARGETS, answers)
    assert found.pop("confusion_matrix") == matrices.tolist()
    for name, exact in [("auroc", "roc_auc_score"), ("auc_pr", "average_precision_score")]:
        area = getattr(sklearn, exact)(TARGETS, LOGITS, average=average)
        assert found.pop(name) == pytest.approx(area, abs=1e-4)
    expected = {
        "precision": sklearn.precision_score(TARGETS, answers, **options),
        "recall": sklearn.recall_score(TARGETS, answers, **options),
        "f2": sklearn.fbeta_score(TARGETS, answers, beta=2, **options),
        "accuracy": sklearn.accuracy_score(TARGETS, answers),
        "hamming_score": 1 - sklearn.hamming_loss(TARGETS, answers),
    }
    assert found == pytest.approx(expected, rel=1e-12)


def test_unknown_labels_are_left_out_and_a_nan_is_wrong():
    logits = np.float32([[2, -1], [np.nan, 3], [1, 2], [-1, 5], [4, 4]])
    targets = np.float32([[1, 0], [1, -1], [0, 1], [0, np.nan], [-1, -1]])
    chosen = [
        *averaged(2, "micro", pad_token=-1),
        metrics.Accuracy(-1, multilabel=True),
        metrics.HammingScore(sigmoid=True, pad_token=-1),
    ]
    # The three positives score 2, 2 and NaN, and the three negatives 1, -1 and -1.
    expected = dict.fromkeys(["precision", "recall", "f2", "auroc", "hamming_score"], 2 / 3)
    expected |= {"auc_pr": (1 + 1 + 3 / 6) / 3, "accuracy": 2 / 4}
    assert figures(chosen, logits, targets) == pytest.approx(expected)


def test_the_hamming_score_takes_logits_unless_told_otherwise():
    chosen = [metrics.HammingScore(), metrics.Accuracy(multilabel=True)]
    found = figures(chosen, np.float32([[0.3, -2], [0.4, 0.2]]), np.array([[1, 0], [1, 1]]))
    assert found == {"hamming_score": 1, "accuracy": 1}
    chosen = named(logits=metrics.HammingScore(), plain=metrics.HammingScore(sigmoid=False))
    found = figures(chosen, np.float32([[0.1, 0.5, 0.6, 0.9]]), np.array([[0, 0, 1, 0]]))
    assert found == {"plain": 0.75, "logits": 0.25}


def test_a_label_that_never_occurs_scores_zero_as_in_scikit_learn():
    sums = np.array([[2, 0], [2, 0], [4, 0]])
    assert metrics.Recall(2, multilabel=True).value(sums) == 0.25
    only_false_alarms = np.array([[0, 0], [2, 0], [0, 0]])
    assert metrics.Precision(2, multilabel=True, average="weighted").value(only_false_alarms) == 0


@pytest.mark.slow
def test_the_top_k_classes_count_as_predicted(sklearn):
    targets = np.arange(500) % 4
    answers, actual = np.sort(LOGITS)[:, [-2]] <= LOGITS, np.eye(4)[targets]
    found = figures([metrics.Precision(4, top_k=2), metrics.Recall(4, top_k=2)], LOGITS, targets)
    scores = sklearn.precision_recall_fscore_support(actual, answers, average="macro")
    assert [found["precision"], found["recall"]] == pytest.approx(scores[:2], rel=1e-12)


@pytest.mark.parametrize(
    ("metric", "logits", "targets", "message"),
    [
        (metrics.Precision(3), (3, 3), (3, 3), "set multilabel=True"),
        (metrics.AucPr(3), (3, 3), (3, 3), "set multilabel=True"),
        (metrics.TopKAccuracy(2), (3, 3), (3, 3), r"use Accuracy\(multilabel=True\)"),
        (metrics.Accuracy(multilabel=True), (3, 3), (3,), "class numbers need jax.nn.one_hot"),
        (metrics.HammingScore(), (3, 1), (3,), r"\[batch, \.\.\., labels\]"),
        (metrics.Recall(3, multilabel=True), (3,), (3,), r"\[batch, \.\.\., 3\]"),
        (metrics.Auroc(2, multilabel=True), (3, 4), (3, 4), r"\[batch, \.\.\., 2\]"),
    ],
)
def test_the_kind_of_target_is_never_guessed(metric, logits, targets, message):
    with pytest.raises(ValueError, match=message):
        trace(metric, np.zeros(logits), np.zeros(targets, int))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.3}, "needs multilabel=True"),
        ({"multilabel": True, "threshold": 2}, "from 0 to 1"),
        ({"multilabel": True, "pad_token": 0}, "such as -1"),
        ({"multilabel": True, "average": "binary"}, "Use average='micro'"),
        ({"multilabel": True, "top_k": 2}, "Set a threshold"),
        ({"top_k": 3}, "at most 2"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        metrics.FBeta(2, **options)
