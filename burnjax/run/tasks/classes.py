"""What the tasks with classes share."""

from collections.abc import Sequence
from typing import Any

import scipy.special
from numpy.typing import NDArray

from burnjax import metrics
from burnjax.run.tasks.base import NamedMetric


def metrics_by_class(classes: int, **options: Any) -> list[NamedMetric]:
    return [
        NamedMetric("precision", lambda: metrics.Precision(classes, **options)),
        NamedMetric("recall", lambda: metrics.Recall(classes, **options)),
        NamedMetric(
            "f1", lambda x: metrics.FBeta(classes, float(x), **options), r"f(\d+(?:\.\d+)?)"
        ),
        NamedMetric("auroc", lambda: metrics.Auroc(classes, **options)),
        NamedMetric("auc_pr", lambda: metrics.AucPr(classes, **options)),
    ]


def threshold_logit(threshold: float | None) -> float:
    return float(scipy.special.logit(threshold or 0.5))


def by_class(probabilities: NDArray[Any], classes: Sequence[str]) -> dict[str, float]:
    rounded = (float(f"{each:.7g}") for each in probabilities)  # All that float32 logits give.
    return dict(zip(classes, rounded, strict=True))
