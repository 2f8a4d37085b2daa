"""The pure functions that the Learner compiles, and the state that they pass along."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from burnjax.core import Module, apply
from burnjax.core.dtypes import describe, widen
from burnjax.metrics import Metric
from burnjax.train.losses import Output

Loss = Callable[[Any, Any], Output]

# Sets a step's keys apart from those that a user splits off the same seed for the weights.
_TRAINING_STREAM = 2**31 - 1


class Totals(struct.PyTreeNode):
    """Sums over the batches of an epoch."""

    loss: Array
    weight: Array
    metrics: dict[str, Any]

    def mean_loss(self) -> Array:
        return self.loss / jnp.where(self.weight == 0, 1, self.weight)


class TrainState(struct.PyTreeNode):
    model: Module
    optimizer_state: optax.OptState
    key_data: Array
    step: Array  # Steps taken.
    diverged_at: Array  # The first step, counted from 1, whose loss was not finite. Else 0.
    totals: Totals


@dataclasses.dataclass(frozen=True)
class Steps:
    loss: Loss
    optimizer: optax.GradientTransformation
    metrics: tuple[Metric, ...]

    def start(self, model: Module, seed: int) -> TrainState:
        key = jax.random.fold_in(jax.random.key(seed), _TRAINING_STREAM)
        optimizer_state, zero = self.optimizer.init(model.params()), jnp.int32(0)
        return TrainState(
            model, optimizer_state, jax.random.key_data(key), zero, zero, self.zeros()
        )

    def zeros(self) -> Totals:
        sums = {metric.name: metric.zeros() for metric in self.metrics}
        return Totals(jnp.zeros((), float), jnp.zeros((), float), sums)

    def train(self, state: TrainState, batch: Any, rows: Array) -> tuple[TrainState, Array]:
        """Take one step. The epoch's mean loss comes apart, to outlive the donated state."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)

        def objective(params: dict[str, Array]) -> tuple[Array, tuple[Module, Totals]]:
            model = state.model.with_params(params)
            output, model = apply(self.loss, model, batch, key=key, rows=rows)
            sums = self._measure(output, rows)
            return sums.mean_loss(), (model, sums)

        params = state.model.params()
        grads, (model, sums) = jax.grad(objective, has_aux=True)(params)
        updates, optimizer_state = self.optimizer.update(grads, state.optimizer_state, params)
        step, totals = state.step + 1, _add(state.totals, sums)
        diverges_now = (state.diverged_at == 0) & ~jnp.isfinite(totals.loss)
        state = state.replace(
            model=model.with_params(optax.apply_updates(params, updates)),
            optimizer_state=optimizer_state,
            step=step,
            diverged_at=jnp.where(diverges_now, step, state.diverged_at),
            totals=totals,
        )
        return state, totals.mean_loss()

    def evaluate(self, totals: Totals, model: Module, batch: Any, rows: Array) -> Totals:
        output, _ = apply(self.loss, model, batch, rows=rows)
        return _add(totals, self._measure(output, rows))

    def figures(self, totals: Totals) -> dict[str, float]:
        """Wait for the device, and work out the loss and each metric."""
        totals = jax.device_get(totals)
        values = {each.name: float(each.value(totals.metrics[each.name])) for each in self.metrics}
        loss = float(totals.loss) / float(totals.weight) if totals.weight else math.nan
        return {"loss": loss, **values}

    def _measure(self, output: Output, rows: Array) -> Totals:
        _check_output(output, len(rows))
        weight = jnp.where(rows, 1.0 if output.weight is None else widen(output.weight), 0.0)
        loss = jnp.where(weight != 0, widen(output.loss), 0) * weight
        sums = {}
        for metric in self.metrics:
            if output.predictions is None or output.targets is None:
                raise ValueError(
                    f"The metric {metric.name!r} needs predictions and targets, but the loss gave "
                    "none. Return train.Output(loss, predictions, targets)."
                )
            sums[metric.name] = metric.measure(output.predictions, output.targets, rows)
        return Totals(loss.sum(), weight.sum(), sums)


def _add(totals: Totals, sums: Totals) -> Totals:
    added: Totals = jax.tree.map(lambda total, new: (total + new).astype(total.dtype), totals, sums)
    return added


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
