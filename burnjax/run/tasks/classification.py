"""Predicting one class for each row."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax.core import Module
from burnjax.core.dtypes import upcast
from burnjax.run.tasks.base import NamedMetric, Supervised
from burnjax.run.tasks.classes import by_class, metrics_by_class, threshold_logit
from burnjax.train._internal import Loss


class Classification(Supervised):
    name, default_metrics = "classification", ("accuracy",)
    baseline_name = "always the commonest class"
    problem_type = "single_label_classification"

    def default_loss(self) -> Loss:
        return train.classification

    def for_metrics(self, loss: Loss) -> Loss:
        if not self.preprocessing.class_weights and self.preprocessing.threshold is None:
            return loss

        def weighted_and_shifted(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if weights := self.preprocessing.class_weights:
                own = 1 if output.weight is None else output.weight
                output = output._replace(weight=own * jnp.array(weights)[batch[1]])
            if output.predictions is None:
                return output
            shift = self._shift()[None].astype(np.float32)
            return output._replace(predictions=upcast(output.predictions) + shift)

        return weighted_and_shifted

    def _shift(self) -> NDArray[np.float64]:
        """What to add to the logits, so that the highest is the class that the threshold picks."""
        positive, threshold = self.preprocessing.positive_class, self.preprocessing.threshold
        shift = -threshold_logit(threshold)
        return np.array([shift if name == positive else 0.0 for name in self.preprocessing.classes])

    def _metrics(self) -> list[NamedMetric]:
        classes = len(self.preprocessing.classes)
        positive = int(self.preprocessing.positive_class != self.preprocessing.classes[0])
        binary = {"average": "binary", "pos_label": positive} if classes == 2 else {}
        return [
            NamedMetric("accuracy", metrics.Accuracy),
            NamedMetric(
                "top_5_accuracy", lambda k: metrics.TopKAccuracy(int(k)), r"top_([1-9]\d*)_accuracy"
            ),
            *metrics_by_class(classes, **binary),
            NamedMetric("matthews_correlation", lambda: metrics.MatthewsCorrelation(classes)),
            NamedMetric("confusion_matrix", lambda: metrics.ConfusionMatrix(classes)),
        ]

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        return {"accuracy": float(np.mean(targets == np.bincount(training.astype(int)).argmax()))}

    def d_output(self) -> int:
        return len(self.preprocessing.classes)

    def answers(self, outputs: NDArray[Any]) -> Iterator[Any]:
        classes, chosen = self.preprocessing.classes, (outputs + self._shift()).argmax(1)
        with np.errstate(invalid="ignore"):
            rows = scipy.special.softmax(outputs, 1)
        for index, row in zip(chosen, rows, strict=True):
            yield {"prediction": classes[index], "probabilities": by_class(row, classes)}
