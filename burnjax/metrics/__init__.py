"""Metrics as sums, so that neither batching nor padding changes them."""

from burnjax.metrics.base import Metric
from burnjax.metrics.classification import Accuracy

__all__ = ["Accuracy", "Metric"]
