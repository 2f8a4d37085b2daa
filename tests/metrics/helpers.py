import jax
import numpy as np

from burnjax.metrics._internal import Totals, batch_sums


def figures(chosen, predictions, targets, batch=64):
    """Over uneven batches, whose padding is the first row, with NaN for its float predictions."""

    @jax.jit
    def add(totals, *arrays):
        return totals.add(chosen, {metric.name: batch_sums(metric, *arrays) for metric in chosen})

    totals = Totals.start(chosen)
    for start in range(0, len(targets), batch - 3):
        places = np.arange(start, start + batch)
        rows = places < min(start + batch - 3, len(targets))
        places = np.where(rows, places, 0)
        padded = predictions[places]
        if padded.dtype.kind == "f":
            padded[~rows] = np.nan
        totals = add(totals, padded, targets[places], rows)
    return totals.compute(chosen)


def named(**chosen):
    """Metrics of one kind need names of their own."""
    for name, metric in chosen.items():
        metric.name = name
    return list(chosen.values())


def trace(metric, predictions, targets):
    return jax.eval_shape(metric.measure, predictions, targets, np.ones(len(targets), bool))
