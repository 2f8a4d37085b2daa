"""Predicting any number of labels for each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

from burnjax import metrics, nn, train
from burnjax.core import Module
from burnjax.core.dtypes import upcast
from burnjax.run.tasks.base import NamedMetric, Supervised
from burnjax.run.tasks.classes import by_class, metrics_by_class, threshold_logit
from burnjax.train._internal import Loss


class Multilabel(Supervised):
    """The metrics pool the yes or no of every label and row: they are micro-averaged."""

    name, default_metrics = "multilabel", ("f1", "precision", "recall")
    baseline_name = "always the commonest labels"
    problem_type = "multi_label_classification"

    def default_loss(self) -> Loss:
        def multilabel(model: Module, batch: Any) -> train.Output:
            logits, loss = model(batch[0]), nn.BinaryCrossEntropyLossConfig(logits=True).init()
            return train.Output(loss(upcast(logits), batch[1], "none").mean(1), logits, batch[1])

        return multilabel

    def for_metrics(self, loss: Loss) -> Loss:
        def shifted(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if output.predictions is None:
                return output
            logits = upcast(output.predictions) - threshold_logit(self.preprocessing.threshold)
            return output._replace(predictions=logits)

        return shifted

    def _metrics(self) -> list[NamedMetric]:
        return [
            *metrics_by_class(len(self.preprocessing.classes), average="micro", multilabel=True),
            NamedMetric("hamming_score", metrics.HammingScore),
        ]

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        """It names as many labels as give the best F1 on the training rows."""
        order = np.argsort(-(shares := training.mean(0)), stable=True)
        count = (shares[order].cumsum() / (shares.sum() + np.arange(len(order)) + 1)).argmax() + 1
        found, actual = targets[:, order[:count]].sum(1).mean(), targets.sum(1).mean()
        scores = 2 * found / (count + actual), found / count, found / (actual or 1)
        return dict(zip(self.default_metrics, map(float, scores), strict=True))

    def d_output(self) -> int:
        return len(self.preprocessing.classes)

    def scale_targets(self, targets: Any) -> Any:
        return targets.astype(np.float32)

    def answers(self, outputs: NDArray[Any]) -> Iterator[Any]:
        classes = self.preprocessing.classes
        for row in outputs:
            chosen = [
                classes[at]
                for at in np.flatnonzero(row > threshold_logit(self.preprocessing.threshold))
            ]
            yield {
                "prediction": chosen,
                "probabilities": by_class(scipy.special.expit(row), classes),
            }
