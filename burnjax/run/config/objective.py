"""The loss and the metrics that the `[train]` table asks for."""

import jax
import numpy as np

from burnjax.core import InputError, Module, apply
from burnjax.data import DataLoader
from burnjax.metrics import Metric
from burnjax.run import plugins
from burnjax.run.config.schema import Train
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.tasks import task_of
from burnjax.run.tasks.base import Method, Setup
from burnjax.train._internal import is_ready_model


def method_and_metrics(
    preprocessing: Preprocessing, setup: Setup, loader: DataLoader
) -> tuple[Method, list[Metric]]:
    """The task's default metrics come first, as far as the loss gives what they need."""
    task, batch = task_of(preprocessing), next(loader.read([np.arange(1)], 0))
    options, model, method = setup.options, setup.model, task.method(setup)
    own = plugins.load_function("train.loss", options.loss) if options.loss else None
    loss = task.for_metrics(own or method.loss)
    defaults = task.default_metrics if method.default_metrics is None else method.default_metrics
    if own is not None and task.has_targets:
        output, _ = jax.eval_shape(
            lambda: apply(loss, model, jax.device_put(batch), key=jax.random.key(0))
        )
        defaults = () if getattr(output, "predictions", None) is None else defaults
    return method._replace(loss=loss), [
        _users_metric(name, preprocessing) if plugins.is_plugin(name) else task.metric(name)
        for name in dict.fromkeys([*defaults, *options.metrics])
    ]


def pads_batches(options: Train, model: Module) -> bool:
    """A task may wrap its ready loss, so the Learner cannot tell."""
    is_safe = options.loss is None and is_ready_model(model)
    return is_safe if options.pad_batches is None else options.pad_batches


def _users_metric(name: str, preprocessing: Preprocessing) -> Metric:
    metric = plugins.load("train.metrics", name)
    if callable(metric):
        metric = plugins.call("train.metrics", name, {}, {"classes": len(preprocessing.classes)})
    if not isinstance(metric, Metric):
        raise InputError(f"{name} gives {metric!r:.60}, but expected a burnjax.metrics.Metric.")
    return metric
