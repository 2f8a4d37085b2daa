"""The training step, as pure functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from burnjax.core import InputError, Module, State, apply
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.flatten import FlatModule
from burnjax.metrics import Metric
from burnjax.metrics._internal import Mean, Totals, batch_sums
from burnjax.ops._internal import autocasting
from burnjax.optim._internal import global_norm
from burnjax.train.blocks import block_paths
from burnjax.train.history import LABELS
from burnjax.train.losses import Loss, Output, check_output, metric_inputs
from burnjax.train.mixed_precision import LossScale, with_compute_dtype
from burnjax.train.options import ComputePrecision, StepOptions
from burnjax.train.remat import rematerialized
from burnjax.train.state import ArraysById, GradAccumulator, Rollback, StepReport, TrainState

# Sets a step's keys apart from those that a user splits off the same seed for the weights.
_TRAINING_STREAM, EVALUATION_STREAM = 2**31 - 1, 2**31 - 2


LOSS, GRADIENT_NORM = Mean("loss"), Mean("gradient_norm")


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is trained and measured, whatever the devices."""

    loss: Loss
    optimizer: optax.GradientTransformation
    metrics: Sequence[Metric]
    schedule: optax.Schedule | None

    def __post_init__(self) -> None:
        if not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"Got the optimizer {self.optimizer!r}, but expected an optax transformation, "
                "such as optim.AdamWConfig().init(1e-3)."
            )
        names = [LOSS.name, GRADIENT_NORM.name, "learning_rate", *LABELS]
        for metric in self.metrics:
            if not isinstance(metric, Metric) or metric.name in names:
                raise ValueError(
                    f"Got the metric {metric!r}, but expected an instance, such as "
                    f"metrics.Accuracy(), whose name is none of {', '.join(names)}."
                )
            names.append(metric.name)


class Step:
    """The Learner's step as pure functions, for a training loop of your own. Jit them yourself.

    `step(state, batch)` is `accumulate` and then `update`. The arguments are the `Learner`'s.

    >>> step = train.Step(train.regression, optax.sgd(0.1))
    >>> state = step.init(nn.Linear(bj.Param([[0.0]])))
    >>> state, report = jax.jit(step)(state, (jnp.ones((4, 1)), jnp.ones(4)))
    >>> state.step.item(), report.loss.item()
    (1, 1.0)
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        *,
        metrics: Sequence[Metric] = (),
        schedule: optax.Schedule | None = None,
        precision: ComputePrecision = "float32",
        ema_decay: float | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        options = StepOptions(
            precision=precision,
            ema_decay=ema_decay,
            activation_checkpointing=activation_checkpointing,
        )
        self._configure(Objective(loss, optimizer, tuple(metrics), schedule), options)

    def _configure(self, objective: Objective, options: StepOptions) -> None:
        self._loss, self._schedule, self._options = objective.loss, objective.schedule, options
        self._optimizer = optax.with_extra_args_support(objective.optimizer)
        self._batch_metrics = (LOSS, *objective.metrics)
        self._step_metrics = (*self._batch_metrics, GRADIENT_NORM)

    def init(self, model: Module, seed: int = 0) -> TrainState:
        """Return the state before any step. `seed` feeds the layers that draw."""
        if not model.params():
            raise ValueError(
                f"This {type(model).__name__} has nothing to train. Give it float Params, or "
                "unfreeze some with require_grad."
            )
        if self._options.activation_checkpointing and not any(block_paths(model)):
            raise InputError(
                f"activation_checkpointing found no blocks in this {type(model).__name__}. Keep "
                "the parts to compute again in a list, a tuple or a dict."
            )
        model = model if model.training else model.train()
        key = jax.random.fold_in(jax.random.key(seed), _TRAINING_STREAM)
        masters = {id: upcast(x) for id, x in model.params().items() if x.dtype.itemsize < 4}
        state = TrainState(
            model,
            self._optimizer.init(model.params() | masters),
            step=jnp.int32(0),
            batches=jnp.uint32(0),
            key_data=jax.random.key_data(key),
            totals=Totals.start(self._step_metrics),
            average=None if self._options.ema_decay is None else _changing_floats(model),
            loss_scale=LossScale.start() if self._options.precision == "float16" else None,
            master_weights=masters or None,
        )
        # Its own buffers may be donated, and strong types spare the second step a compilation.
        copied: TrainState = jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), state)
        return copied

    def __call__(
        self, state: TrainState, batch: Any, rows: Array | None = None
    ) -> tuple[TrainState, StepReport]:
        """Train on one batch. `rows`, a bool vector, marks its real rows if it is padded."""

        def value_fn(params: ArraysById) -> Any:  # For optimizers that search along a line.
            return self._scaled_loss(_rounded(params, state.model), state, batch, rows)[1][0]

        extras = {"value_fn": value_fn} if state.pending is None else {}
        return self._update(self.accumulate(state, batch, rows), extras)

    def accumulate(self, state: TrainState, batch: Any, rows: Array | None = None) -> TrainState:
        """Add a batch to the gradient of the next update, by the weight of its rows."""
        differentiate = jax.grad(self._scaled_loss, has_aux=True)
        grads, (loss, model, sums) = differentiate(state.model.params(), state, batch, rows)
        grads, rollback = jax.tree.map(upcast, grads), None
        if state.loss_scale is not None:
            grads = {id: x / state.loss_scale.factor for id, x in grads.items()}
            rollback = _rollback_to(state)
        pending = GradAccumulator(grads, loss, sums[LOSS.name][1], rollback)
        if state.pending is not None:
            pending = _joined(state.pending, pending)
        totals = state.totals.add(self._batch_metrics, sums)
        return state.replace(model=model, batches=state.batches + 1, totals=totals, pending=pending)

    def update(self, state: TrainState) -> tuple[TrainState, StepReport]:
        """Apply the gradient that has been accumulated."""
        return self._update(state, {})

    def metrics(self, state: TrainState) -> dict[str, Any]:
        """Return the loss, metrics and gradient norm since `init` or `reset`. Do not jit this."""
        return state.totals.compute(self._step_metrics)

    def figures(self, state: TrainState) -> dict[str, Any]:
        """The older name of `metrics`."""
        return Step.metrics(self, state)

    def reset(self, state: TrainState) -> TrainState:
        """Start the metrics anew, as for a new epoch."""
        return state.replace(totals=Totals.start(self._step_metrics))

    def _measure(
        self, model: Module, batch: Any, rows: Array | None, key: Array | None = None
    ) -> tuple[Array, Module, dict[str, Any]]:
        """Return the mean loss, the model with its new State, and each metric's sums."""

        def loss(model: Module) -> Output:
            with autocasting(self._options.precision != "float32"):
                return self._loss(self._as_configured(model), batch)

        output, model = apply(loss, model, key=key, rows=rows)
        rows = jnp.ones(len(jax.tree.leaves(batch)[0]), bool) if rows is None else rows
        check_output(output, len(rows))
        sums = {x.name: batch_sums(x, *metric_inputs(x, output), rows) for x in self._batch_metrics}
        total, weight = sums[LOSS.name]
        return total / jnp.where(weight == 0, 1, weight), model, sums

    def _as_configured(self, model: Module) -> Module:
        """Return the model that the loss gets: in mixed precision, with its blocks recomputed."""
        model = self._in_mixed_precision(model)
        return rematerialized(model) if self._options.activation_checkpointing else model

    def _in_mixed_precision(self, model: Module) -> Module:
        precision = self._options.precision
        return model if precision == "float32" else with_compute_dtype(model, precision)

    def _scaled_loss(
        self, params: ArraysById, state: TrainState, batch: Any, rows: Array | None
    ) -> tuple[Array, Any]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.batches)
        measured = self._measure(state.model.with_params(params), batch, rows, key)
        return measured[0] * (1 if state.loss_scale is None else state.loss_scale.factor), measured

    def _update(self, state: TrainState, extras: dict[str, Any]) -> tuple[TrainState, StepReport]:
        if state.pending is None:
            raise ValueError("update found no gradient. Call accumulate first.")
        pending, scale, norm = state.pending, state.loss_scale, global_norm(state.pending.grads)
        is_finite = jnp.stack([norm.is_finite[id] for id in state.model.params()])
        updates_done = state.step if scale is None else state.step - scale.skipped_steps
        new, skips = self._optimized(state, pending, updates_done, extras), jnp.bool(False)
        counted = {GRADIENT_NORM.name: jnp.stack([norm.value, 1])}
        new = new.replace(totals=state.totals.add([GRADIENT_NORM], counted))
        if scale is not None and (rollback := pending.rollback) is not None:
            skips = scale.should_skip(is_finite.all() & jnp.isfinite(pending.loss))
            model = FlatModule(state.model).with_arrays(rollback.states)
            new = optax.tree.where(skips, state.replace(model=model, totals=rollback.totals), new)
            new = new.replace(loss_scale=scale.after(skips))
        report = StepReport(
            pending.loss,
            jnp.where(skips, 0, pending.weight),
            norm.value,
            None if self._schedule is None else jnp.asarray(self._schedule(updates_done)),
            faulty_param=jnp.where(is_finite.all() | skips, -1, is_finite.argmin()),
        )
        return new.replace(step=state.step + 1, pending=None), report

    def _optimized(
        self,
        state: TrainState,
        pending: GradAccumulator,
        updates_done: Array,
        extras: dict[str, Any],
    ) -> TrainState:
        """Return the state with new weights, their moving average, and the optimizer's state."""
        params = _at_full_precision(state)
        grads = {id: pending.grads[id].astype(x.dtype) for id, x in params.items()}
        updates, optimizer_state = self._optimizer.update(
            grads, state.optimizer_state, params, value=pending.loss, grad=grads, **extras
        )
        params = optax.apply_updates(params, updates)
        model, average = state.model.with_params(_rounded(params, state.model)), state.average
        if (decay := self._options.ema_decay) is not None:
            # As in Adam, the first steps are weighted up, so that the start counts nowhere.
            share = (1 - decay) / -jnp.expm1((updates_done + 1) * jnp.log1p(decay - 1))
            average = jax.tree.map(_toward(share), average, _changing_floats(model) | params)
        masters = state.master_weights and {id: params[id] for id in state.master_weights}
        return state.replace(
            model=model, optimizer_state=optimizer_state, average=average, master_weights=masters
        )


def _at_full_precision(state: TrainState) -> ArraysById:
    """Return the weights that the optimizer updates. One that a user's loop has set stays so."""
    params = state.model.params()
    return params | {
        id: jnp.where(master.astype(params[id].dtype) == params[id], master, upcast(params[id]))
        for id, master in (state.master_weights or {}).items()
    }


def _rounded(params: ArraysById, model: Module) -> ArraysById:
    return {id: params[id].astype(x.dtype) for id, x in model.params().items()}


def _rollback_to(state: TrainState) -> Rollback:
    states = {leaf.id: leaf.array for leaf in FlatModule(state.model).variables(State)}
    return Rollback(states, state.totals, is_set=jnp.bool(True))


def zero_accumulator(state: TrainState) -> GradAccumulator:
    """Starting from this lets a step's first batch share the compiled program of the others."""
    grads = jax.tree.map(upcast, state.model.params())
    rollback = None if state.loss_scale is None else _rollback_to(state)
    like = GradAccumulator(grads, jnp.zeros(()), jnp.zeros(()), rollback)
    zeros: GradAccumulator = optax.tree.zeros_like(like)
    return zeros


def _joined(old: GradAccumulator, new: GradAccumulator) -> GradAccumulator:
    weight = old.weight + new.weight
    share = new.weight / jnp.where(weight == 0, 1, weight)
    grads, loss = jax.tree.map(_toward(share), (old.grads, old.loss), (new.grads, new.loss))
    rollback = old.rollback and optax.tree.where(old.rollback.is_set, old.rollback, new.rollback)
    return GradAccumulator(grads, loss, weight, rollback)


def _toward(share: Array) -> Callable[[Array, Array], Array]:
    def moved(old: Array, new: Array) -> Array:
        return jnp.where(old == new, old, old + share * (new - old)).astype(old.dtype)

    return moved


def _changing_floats(model: Module) -> ArraysById:
    states = [leaf for leaf in FlatModule(model).variables(State) if not leaf.content.frozen]
    arrays = model.params() | {leaf.id: leaf.array for leaf in states if is_float(leaf.array)}
    return {id: upcast(array) for id, array in arrays.items()}
