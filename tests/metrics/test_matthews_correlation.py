import math

import numpy as np
import pytest
from sklearn.metrics import matthews_corrcoef

from burnjax import metrics


def value(logits, targets, **options):
    metric = metrics.MatthewsCorrelation(logits.shape[-1], **options)
    return metric.value(np.asarray(metric.measure(logits, targets, np.ones(len(targets), bool))))


@pytest.mark.parametrize("classes", [2, 5])
def test_it_is_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    targets = rng.integers(-1, classes, 99)
    logits, is_real = rng.normal(size=(99, classes)) + np.eye(classes)[targets], targets >= 0
    expected = matthews_corrcoef(targets[is_real], logits[is_real].argmax(1))
    assert value(logits, targets, pad_token=-1) == pytest.approx(expected)


def test_one_class_gives_zero_and_no_rows_give_nan():
    assert value(np.eye(2)[[0, 0]], np.array([0, 1])) == 0
    assert math.isnan(value(np.eye(2), np.array([-1, -1]), pad_token=-1))
