"""Running the loss function on a batch, and measuring what it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from burnjax.core import Module, apply
from burnjax.core.dtypes import describe, upcast
from burnjax.core.surgery import with_forwards
from burnjax.metrics import Metric
from burnjax.metrics.accumulator import Totals
from burnjax.metrics.loss import Mean
from burnjax.train.history import LABELS
from burnjax.train.losses import Output
from burnjax.train.mixed_precision import casting_input, with_compute_dtype
from burnjax.train.options import StepOptions
from burnjax.train.remat import block_paths, rematerialized

Loss = Callable[[Any, Any], Output]

LOSS, GRADIENT_NORM = Mean("loss"), Mean("gradient_norm")


class Scorer:
    def __init__(self, loss: Loss, metrics: Sequence[Metric], options: StepOptions) -> None:
        _check_metrics(metrics)
        self.loss, self.metrics, self._options = loss, (LOSS, *metrics), options

    def measure(
        self, model: Module, batch: Any, rows: Array | None, key: Array | None = None
    ) -> tuple[Array, Module, dict[str, Any]]:
        """Return the mean loss, the model with its new State, and each metric's sums."""

        def loss(model: Module) -> Output:
            return self.loss(self._as_configured(model), batch)

        output, model = apply(loss, model, key=key, rows=rows)
        rows = jnp.ones(len(jax.tree.leaves(batch)[0]), bool) if rows is None else rows
        _check_output(output, len(rows))
        sums = {each.name: each.measure(*_read_by(each, output), rows) for each in self.metrics}
        total, weight = sums[LOSS.name]
        return total / jnp.where(weight == 0, 1, weight), model, sums

    def _as_configured(self, model: Module) -> Module:
        options = self._options
        if options.precision == "float32" and not options.activation_checkpointing:
            return model
        if options.precision != "float32":
            model = with_compute_dtype(model, options.precision)
        blocks = set(block_paths(model)) if options.activation_checkpointing else ()

        def wrap(path: str, module: Module) -> Callable[..., Any] | None:
            forward = casting_input(module)
            return rematerialized(module, forward or module.forward) if path in blocks else forward

        return with_forwards(model, wrap)

    def evaluate(
        self, totals: Totals, model: Module, batch: Any, rows: Array
    ) -> tuple[Totals, Array]:
        loss, _, sums = self.measure(model.valid(), batch, rows)
        return totals.add(self.metrics, sums), loss


def _read_by(metric: Metric, output: Output) -> tuple[Array, Array]:
    if metric.reads_loss:
        loss = upcast(output.loss)
        return loss, jnp.ones_like(loss) if output.weight is None else upcast(output.weight)
    if output.predictions is None or output.targets is None:
        raise ValueError(
            f"The metric {metric.name!r} needs predictions and targets, but the loss gave "
            "none. Return train.Output(loss, predictions, targets)."
        )
    return jax.lax.stop_gradient((output.predictions, output.targets))


def _check_output(output: object, rows: int) -> None:
    if not isinstance(output, Output):
        raise TypeError(
            f"The loss function returned a {type(output).__name__}, but expected a train.Output "
            "whose loss has one value a row."
        )
    for name, array in (("loss", output.loss), ("weight", output.weight)):
        if (name == "loss" or array is not None) and getattr(array, "shape", None) != (rows,):
            raise ValueError(
                f"The loss function returned a {name} of {describe(array)}, but expected shape "
                f"({rows},): one value a row, so that padding can be left out. "
                "Use reduction='none'."
            )


def _check_metrics(metrics: Sequence[Metric]) -> None:
    names = [LOSS.name, GRADIENT_NORM.name, "learning_rate", *LABELS]
    for metric in metrics:
        if not isinstance(metric, Metric) or metric.name in names:
            raise ValueError(
                f"Got the metric {metric!r}, but expected an instance, such as "
                f"metrics.Accuracy(), whose name is none of {', '.join(names)}."
            )
        names.append(metric.name)
