"""Metrics for the Learner.

Each is computed over all the batches, so neither the batch size nor padding changes it.
`Metric` shows how to write one, and how to compute one for a single batch.
"""

from burnjax._utils.exports import list_exports as _list_exports
from burnjax.metrics.base import Metric as Metric
from burnjax.metrics.classification import (
    Accuracy as Accuracy,
    ConfusionMatrix as ConfusionMatrix,
    FBeta as FBeta,
    HammingScore as HammingScore,
    MatthewsCorrelation as MatthewsCorrelation,
    Precision as Precision,
    Recall as Recall,
    TopKAccuracy as TopKAccuracy,
)
from burnjax.metrics.entities import EntityScore as EntityScore
from burnjax.metrics.image import MsSsim as MsSsim, Psnr as Psnr, Ssim as Ssim
from burnjax.metrics.loss import Perplexity as Perplexity
from burnjax.metrics.ranking import AucPr as AucPr, Auroc as Auroc
from burnjax.metrics.regression import R2 as R2, Mae as Mae, Rmse as Rmse
from burnjax.metrics.retrieval import (
    MeanReciprocalRank as MeanReciprocalRank,
    RecallAtK as RecallAtK,
)
from burnjax.metrics.segmentation import Dice as Dice
from burnjax.metrics.text import (
    BleuScore as BleuScore,
    CharErrorRate as CharErrorRate,
    RougeLScore as RougeLScore,
    WordErrorRate as WordErrorRate,
)

_list_exports(globals())
