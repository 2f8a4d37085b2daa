"""A user's own task, whose batches reach their loss as they are."""

from burnjax import metrics
from burnjax.core import InputError
from burnjax.run.tasks.base import NamedMetric, Task
from burnjax.train._internal import Loss


class Custom(Task):
    name = "custom"

    def default_loss(self) -> Loss:
        raise InputError("train.loss is required, since the items are not (inputs, target) pairs.")

    def _metrics(self) -> list[NamedMetric]:
        return [
            NamedMetric("accuracy", metrics.Accuracy),
            NamedMetric("perplexity", metrics.Perplexity),
            NamedMetric("mae", metrics.Mae),
            NamedMetric("rmse", metrics.Rmse),
            NamedMetric("r2", metrics.R2),
        ]
