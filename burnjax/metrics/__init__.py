"""Metrics for the Learner.

Each is computed from sums over the batches, so neither the batch size nor padding changes it.
`Metric` shows how to write one, and how to compute one for a single batch.
"""

from burnjax.metrics.base import Metric
from burnjax.metrics.classification import (
    Accuracy,
    Auroc,
    ConfusionMatrix,
    FBeta,
    Precision,
    Recall,
    TopKAccuracy,
)
from burnjax.metrics.loss import Perplexity
from burnjax.metrics.regression import R2, Mae, Rmse

__all__ = [
    "R2",
    "Accuracy",
    "Auroc",
    "ConfusionMatrix",
    "FBeta",
    "Mae",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "Rmse",
    "TopKAccuracy",
]
