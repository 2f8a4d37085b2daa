"""The loss and the metrics of a run."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from burnjax import metrics, train
from burnjax.core import InputError, Module, apply
from burnjax.core.errors import suggest
from burnjax.data import DataLoader
from burnjax.run import plugins
from burnjax.run.config.schema import Train
from burnjax.run.preprocessing import Preprocessing
from burnjax.train.scoring import Loss

_USUAL = {
    "classification": ["accuracy"],
    "regression": ["mae", "rmse", "r2"],
    "language_modelling": ["perplexity"],
    "custom": [],
}


def choose(
    options: Train, preprocessing: Preprocessing, model: Module, loader: DataLoader
) -> tuple[Loss, list[metrics.Metric]]:
    """Return the loss, and its task's usual metrics followed by those asked for."""
    loss, batch = _loss(options.loss, preprocessing), next(loader.read([np.arange(1)], 0))
    usual = _USUAL[preprocessing.task]
    if options.loss is not None and preprocessing.task != "language_modelling":
        output, _ = jax.eval_shape(
            lambda: apply(loss, model, jax.device_put(batch), key=jax.random.key(0))
        )
        usual = [] if getattr(output, "predictions", None) is None else usual
    names = dict.fromkeys([*usual, *options.metrics])
    return loss, [
        (_custom if plugins.is_plugin(name) else _own)(name, preprocessing) for name in names
    ]


def _loss(name: str | None, preprocessing: Preprocessing) -> Loss:
    if name is None and preprocessing.task == "custom":
        raise InputError("train.loss is required, since the items are not (inputs, target) pairs.")
    loss: Loss = (
        plugins.load_function("train.loss", name) if name else getattr(train, preprocessing.task)
    )
    if preprocessing.task != "regression":
        return loss

    def with_figures_in_target_units(model: Module, batch: Any) -> train.Output:
        output = loss(model, batch)
        if getattr(output, "predictions", None) is None or output.targets is None:
            return output
        predictions, targets = map(preprocessing.in_target_units, output[1:3])
        return output._replace(predictions=predictions, targets=targets)

    return with_figures_in_target_units


def _custom(name: str, preprocessing: Preprocessing) -> metrics.Metric:
    metric = plugins.load("train.metrics", name)
    if callable(metric):
        metric = plugins.call("train.metrics", name, {}, {"classes": len(preprocessing.classes)})
    if not isinstance(metric, metrics.Metric):
        raise InputError(f"{name} gives {metric!r:.60}, but expected a burnjax.metrics.Metric.")
    return metric


def _own(name: str, preprocessing: Preprocessing) -> metrics.Metric:
    classes = len(preprocessing.classes)
    average: Any = "binary" if classes == 2 else "macro"
    of_classes: dict[str, Callable[..., metrics.Metric]] = {
        "accuracy": metrics.Accuracy,
        r"top_([1-9]\d*)_accuracy": lambda k: metrics.TopKAccuracy(int(k)),
        "precision": lambda: metrics.Precision(classes, average=average),
        "recall": lambda: metrics.Recall(classes, average=average),
        r"f(\d+(?:\.\d+)?)": lambda beta: metrics.FBeta(classes, float(beta), average=average),
        "auroc": lambda: metrics.Auroc(classes),
        "confusion_matrix": lambda: metrics.ConfusionMatrix(classes),
    }
    of_quantities = {
        "mae": metrics.Mae,
        "rmse": metrics.Rmse,
        "r2": lambda: metrics.R2(*preprocessing.target_shape[-1:]),
    }
    by_task: dict[str, Any] = {
        "classification": of_classes,
        "regression": of_quantities,
        "language_modelling": {"perplexity": metrics.Perplexity},
        "custom": {"accuracy": metrics.Accuracy, "perplexity": metrics.Perplexity, **of_quantities},
    }
    makers = by_task[preprocessing.task]
    for pattern, make in makers.items():
        if match := re.fullmatch(pattern, name):
            metric: metrics.Metric = make(*match.groups())
            return metric
    examples = [re.sub(r"\(.*\)", "1" if each[0] == "f" else "5", each) for each in makers]
    raise InputError(
        f"train.metrics has {name!r}, but {preprocessing.task} has no such. "
        + suggest(name, examples)
    )
