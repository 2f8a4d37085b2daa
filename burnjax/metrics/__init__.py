"""Metrics as sums, so that neither batching nor padding changes them."""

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
