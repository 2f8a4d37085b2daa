"""Metrics for the Learner.

Each is computed from sums over the batches, so neither the batch size nor padding changes it.
`Metric` shows how to write one, and how to compute one for a single batch.
"""

from burnjax.metrics.base import Metric
from burnjax.metrics.classification import (
    Accuracy,
    ConfusionMatrix,
    FBeta,
    HammingScore,
    Precision,
    Recall,
    TopKAccuracy,
)
from burnjax.metrics.image import MsSsim, Psnr, Ssim
from burnjax.metrics.loss import Perplexity
from burnjax.metrics.ranking import AucPr, Auroc
from burnjax.metrics.regression import R2, Mae, Rmse
from burnjax.metrics.segmentation import Dice
from burnjax.metrics.text import BleuScore, CharErrorRate, RougeLScore, WordErrorRate

__all__ = [
    "R2",
    "Accuracy",
    "AucPr",
    "Auroc",
    "BleuScore",
    "CharErrorRate",
    "ConfusionMatrix",
    "Dice",
    "FBeta",
    "HammingScore",
    "Mae",
    "Metric",
    "MsSsim",
    "Perplexity",
    "Precision",
    "Psnr",
    "Recall",
    "Rmse",
    "RougeLScore",
    "Ssim",
    "TopKAccuracy",
    "WordErrorRate",
]
