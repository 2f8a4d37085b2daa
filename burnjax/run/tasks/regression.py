"""Predicting numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import metrics, train
from burnjax.core import Module
from burnjax.run.tasks.base import NamedMetric, Supervised
from burnjax.train._internal import Loss


class Regression(Supervised):
    """The model learns standardized targets. Its metrics and answers are in the data's units."""

    name, default_metrics = "regression", ("mae", "rmse", "r2")
    baseline_name = "always the mean"
    problem_type = "regression"

    def default_loss(self) -> Loss:
        return train.regression

    def for_metrics(self, loss: Loss) -> Loss:
        def in_target_units(model: Module, batch: Any) -> train.Output:
            output = loss(model, batch)
            if getattr(output, "predictions", None) is None or output.targets is None:
                return output
            predictions, targets = map(self.preprocessing.in_target_units, output[1:3])
            return output._replace(predictions=predictions, targets=targets)

        return in_target_units

    def _metrics(self) -> list[NamedMetric]:
        return [
            NamedMetric("mae", metrics.Mae),
            NamedMetric("rmse", metrics.Rmse),
            NamedMetric("r2", lambda: metrics.R2(*self.preprocessing.target_shape[-1:])),
        ]

    def baseline(self, training: NDArray[Any], targets: NDArray[Any]) -> dict[str, float]:
        seen, held = (
            self.preprocessing.in_target_units(self.scale_targets(x), np.float64)
            for x in (training, targets)
        )
        columns = (*self.preprocessing.target_shape[-1:], 1)[0]
        errors, held = (x.reshape(-1, columns) for x in (held - seen.mean(0), held))
        scores = {"mae": np.abs(errors).mean(), "rmse": np.sqrt(np.mean(errors**2))}
        if held.var(0).all():
            scores["r2"] = np.mean(1 - np.mean(errors**2, 0) / held.var(0))
        return {name: float(score) for name, score in scores.items()}

    def d_output(self) -> int:
        return math.prod(self.preprocessing.target_shape)

    def scale_targets(self, targets: Any) -> Any:
        if self.preprocessing.table is not None:
            return targets  # A table's encoder has scaled them, as it has the inputs.
        mean, std = np.array(self.preprocessing.target_mean), self.preprocessing.target_std
        return ((targets - mean) / std).astype(np.float32)

    def unscale_outputs(self, outputs: Any) -> Any:
        return self.preprocessing.in_target_units(outputs)

    def answers(self, outputs: NDArray[Any]) -> Iterator[Any]:
        values = self.preprocessing.in_target_units(outputs, np.float64).tolist()
        if names := self.preprocessing.target_names:
            values = [dict(zip(names, row, strict=True)) for row in values]
        return ({"prediction": value} for value in values)
