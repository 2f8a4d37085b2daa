"""One pass of a model over a loader."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from burnjax.core import Module
from burnjax.metrics._internal import joined_rows, plain_value
from burnjax.train.batches.prefetch import Batch, Prefetcher
from burnjax.train.divergence import check_indices, check_reported_index
from burnjax.train.output import Measured, Sums, added, means_of
from burnjax.train.step.compiled import CompiledSteps

# The host reads each result this many steps late, so that the device always has work.
READING_LAG = 2


def evaluate(
    steps: CompiledSteps,
    model: Module,
    batches: Prefetcher,
    seed: int,
    between_batches: Callable[[], None] | None = None,
) -> dict[str, Any]:
    totals, count, extras = steps.zero_totals(steps.summed_metrics), 0, Sums()
    scores = {metric.name: list[Any]() for metric in steps.ranking_metrics}
    unread: deque[tuple[int, Measured, Batch]] = deque()
    has_looked = False

    def read(number: int, measured: Measured, batch: Batch) -> None:
        nonlocal has_looked, extras
        extras = added(extras, measured.extras, measured.weight)
        for name, each in measured.sums.items():
            scores[name].append(each.on_host())
        where = f"in batch {number} to evaluate"
        check_reported_index(measured.bad_index, where)
        if not has_looked and not math.isfinite(measured.loss):
            check_indices(steps.objective.loss, model.valid(), [batch.on_host], where)
            has_looked = True  # The metrics will show the NaN.

    with contextlib.closing(batches.epoch()) as ready:
        for count, batch in enumerate(ready, start=1):
            draw = np.array([seed, count], np.uint32)
            made = steps.rollout(model, batch.on_host, seed, 0, count) if batches.is_raw else ()
            for each in [*map(batches.placed, made)] or [batch]:
                totals, measured = steps.eval_step(totals, model, *each.for_step, draw)
                unread.append((count, measured, each))
            while len(unread) > (0 if batch.is_last else READING_LAG):
                read(*unread.popleft())
            if between_batches is not None:
                between_batches()
    if count == 0:
        raise ValueError("The loader to evaluate on gave no batch, but expected at least one.")
    values = totals.compute(steps.summed_metrics)
    for metric in steps.ranking_metrics:
        values[metric.name] = plain_value(metric, joined_rows(scores.pop(metric.name)))
    return {x.name: values[x.name] for x in steps.pure.batch_metrics} | means_of(extras)
