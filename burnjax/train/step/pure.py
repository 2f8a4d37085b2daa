"""The training step, as pure functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from burnjax._utils.padding import knowing_padding
from burnjax.core import InputError, Module, State, apply
from burnjax.core.dtypes import is_float, upcast
from burnjax.core.flatten import FlatModule
from burnjax.metrics import Metric
from burnjax.metrics._internal import Totals
from burnjax.ops._internal import autocasting, first_bad_index, watching_indices
from burnjax.optim._internal import global_norm
from burnjax.train.batches.fields import common_rows, fields_of
from burnjax.train.losses import check_rows, ready_loss_name
from burnjax.train.mixed_precision import LossScale, with_compute_dtype
from burnjax.train.options import ComputePrecision, StepOptions
from burnjax.train.output import (
    GRADIENT_NORM,
    LOSS,
    Loss,
    Measured,
    Output,
    checked_output,
    measure,
    with_padded_targets,
)
from burnjax.train.step import fsdp
from burnjax.train.step.blocks import block_paths, recomputing, transform_blocks
from burnjax.train.step.objective import Objective, params_under
from burnjax.train.step.state import ArraysById, GradAccumulator, Rollback, StepReport, TrainState

S = TypeVar("S", bound=TrainState)


class Forward(NamedTuple):
    """What a call of the loss gives."""

    output: Output
    model: Module  # With its new State.
    bad_index: Array | None  # As in `StepReport`.


LossFn = Callable[[ArraysById], tuple[Array, Forward]]  # From some params to the mean loss.

# Sets a step's keys apart from those that a user splits off the same seed for the weights.
_TRAINING_STREAM, EVALUATION_STREAM, ROLLOUT_STREAM = 2**31 - 1, 2**31 - 2, 2**31 - 3
# These compare the model with a reference, from which dropout alone would set it apart. They cannot
# call `valid()` themselves, which would undo activation checkpointing.
_WITHOUT_DROPOUT = ("dpo", "grpo")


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
        self._steps = PureSteps(Objective(loss, optimizer, tuple(metrics), schedule), options)

    def init(self, model: Module, seed: int = 0) -> TrainState:
        """Return the state before any step. `seed` feeds the layers that draw."""
        return self._steps.init(model, seed)

    @staticmethod
    def prepare(batch: Any) -> Any:
        """Turn a loader's batch into what a jitted step takes, as the Learner does.

        `jit` takes only an array's values, so this hands on a `PaddingBatcher`'s lengths too.
        """
        return fields_of(batch).batch

    def __call__(
        self, state: TrainState, batch: Any, rows: Array | None = None
    ) -> tuple[TrainState, StepReport]:
        """Train on one batch. `rows`, a bool vector, marks its real rows if it is padded."""
        return self._steps.train(state, batch, rows)

    def accumulate(self, state: TrainState, batch: Any, rows: Array | None = None) -> TrainState:
        """Add a batch to the gradient of the next update, by the weight of its rows."""
        return self._steps.accumulate(state, batch, rows)[0]

    def update(self, state: TrainState) -> tuple[TrainState, StepReport]:
        """Apply the gradient that has been accumulated."""
        return self._steps.update(state)

    def metrics(self, state: TrainState) -> dict[str, Any]:
        """Return the loss, metrics and gradient norm since `init` or `reset`. Do not jit this."""
        return state.totals.compute(self._steps.step_metrics)

    def reset(self, state: TrainState) -> TrainState:
        """Start the metrics anew, as for a new epoch."""
        return state.replace(totals=Totals.start(self._steps.step_metrics))


class GradientCheck(NamedTuple):
    """A gradient's norm, and what follows if the gradient is not finite."""

    norm: Array
    skips: Array  # Whether loss scaling skips the update.
    faulty_param: Array  # As in `StepReport`.

    @classmethod
    def of(cls, state: TrainState, grads: ArraysById, loss: Array) -> Self:
        norm, skips = global_norm(grads), jnp.bool(False)
        is_finite = jnp.array([norm.is_finite.get(id, True) for id in state.model.params()])
        if state.loss_scale is not None:
            skips = state.loss_scale.should_skip(is_finite.all() & jnp.isfinite(loss))
        return cls(norm.value, skips, jnp.where(is_finite.all() | skips, -1, is_finite.argmin()))

    def chosen(self, updated: S, skipped: S) -> S:
        """Return whichever of the two states applies, with its next loss scale."""
        if (scale := skipped.loss_scale) is None:
            return updated
        state: S = optax.tree.where(self.skips, skipped, updated)
        return state.replace(loss_scale=scale.after(self.skips))


class PureSteps:
    """What `Step` and the Learner compute. With `gather`, the weights are sharded as in FSDP."""

    def __init__(
        self, objective: Objective, options: StepOptions, gather: fsdp.Gather | None = None
    ) -> None:
        self._objective, self._options, self._gather = objective, options, gather
        self.batch_metrics = (LOSS, *objective.metrics)
        self.step_metrics = (*self.batch_metrics, GRADIENT_NORM)

    def with_loss_keywords(self, keywords: dict[str, Any] | None) -> Self:
        if not keywords:
            return self
        loss = functools.partial(self._objective.loss, **keywords)
        return type(self)(
            dataclasses.replace(self._objective, loss=loss), self._options, self._gather
        )

    @property
    def loss(self) -> Loss:
        return self._objective.loss

    def init(self, model: Module, seed: int) -> TrainState:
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
        optimizer_states = {
            path: each.init({id: masters.get(id, x) for id, x in params_under(model, path).items()})
            for path, each in self._objective.optimizers.items()
        }
        state = TrainState(
            model,
            optimizer_states.get(None, optimizer_states),
            step=jnp.int32(0),
            batches=jnp.uint32(0),
            key_data=jax.random.key_data(key),
            totals=Totals.start(self.step_metrics),
            average=None if self._options.ema_decay is None else _changing_floats(model),
            loss_scale=LossScale.start() if self._options.precision == "float16" else None,
            master_weights=masters or None,
        )
        # Its own buffers may be donated, and strong types spare the second step a compilation.
        copied: TrainState = jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), state)
        return copied

    def train(
        self, state: TrainState, batch: Any, rows: Array | None
    ) -> tuple[TrainState, StepReport]:
        alone = state.pending is None  # An optimizer that searches along a line sees one batch.
        loss_fn = self._loss_fn(self._objective.loss, state, batch, rows)
        return self.update(self.accumulate(state, batch, rows)[0], loss_fn if alone else None)

    def accumulate(
        self, state: TrainState, batch: Any, rows: Array | None
    ) -> tuple[TrainState, Measured]:
        loss_fn = self._loss_fn(self._objective.loss, state, batch, rows)
        grads, (output, model, bad) = gradients(loss_fn, state.model.params(), state.loss_scale)
        measured = measure(output, self._objective.metrics, rows)._replace(bad_index=bad)
        rollback = None if state.loss_scale is None else _rollback_to(state)
        pending = GradAccumulator(
            grads, measured.loss, measured.weight, rollback, measured.extras, bad
        )
        if state.pending is not None:
            pending = _joined(state.pending, pending)
        totals = state.totals.add(self.batch_metrics, measured.sums)
        new = state.replace(model=model, batches=state.batches + 1, totals=totals, pending=pending)
        return new, measured

    def _loss_fn(self, loss: Loss, state: TrainState, batch: Any, rows: Array | None) -> LossFn:
        def loss_fn(params: ArraysById) -> tuple[Array, Forward]:
            model = state.model.with_params(params)
            forward = self.forward(loss, model, batch, rows, next_key_of(state))
            return measure(forward.output, (), rows).loss, forward

        return loss_fn

    def forward(
        self, loss: Loss, model: Module, batch: Any, rows: Array | None, key: Array
    ) -> Forward:
        def configured(model: Module) -> Output:
            if ready_loss_name(loss) in _WITHOUT_DROPOUT:
                model = model.valid()
            with autocasting(self._options.precision != "float32"), knowing_padding(batch) as plain:
                check_rows(loss, plain)
                return with_padded_targets(loss(self._as_configured(model), plain))

        run = functools.partial(apply, configured, key=key, rows=rows)
        (output, model), bad = watching_indices(run, model)
        count = common_rows(batch) if rows is None else len(rows)
        any_rows = self._objective.train_step is not None
        output = checked_output(output, count, any_rows=any_rows)
        if bad is not None:  # As for a label, so that a loop of one's own sees it too.
            output = output._replace(loss=upcast(output.loss) * jnp.where(bad[0], jnp.nan, 1))
        return Forward(output, model, bad)

    def _as_configured(self, model: Module) -> Module:
        """Return the model that the loss gets: in mixed precision, with its blocks recomputed."""
        gather, recomputes = self._gather, self._options.activation_checkpointing
        if gather is not None:
            model = fsdp.gathered_outside_blocks(model, gather)
        if self._options.precision != "float32":
            model = with_compute_dtype(model, self._options.precision)
        if gather is not None:
            return fsdp.gathering_by_block(model, gather, recomputes)
        return transform_blocks(model, recomputing) if recomputes else model

    def update(
        self, state: TrainState, loss_fn: LossFn | None = None
    ) -> tuple[TrainState, StepReport]:
        if (pending := state.pending) is None:
            raise ValueError("update found no gradient. Call accumulate first.")
        check, scale = GradientCheck.of(state, pending.grads, pending.loss), state.loss_scale
        updates_done = state.step if scale is None else state.step - scale.skipped_steps
        new = self._optimized(state, None, pending.grads, pending.loss, loss_fn)
        new = self._counted(new, updates_done, check.norm)
        if (rollback := pending.rollback) is not None:
            model = FlatModule(state.model).with_arrays(rollback.states)
            new = check.chosen(new, state.replace(model=model, totals=rollback.totals))
        report = self._report(pending, check, updates_done)
        return new.replace(step=state.step + 1, pending=None), report

    def _report(
        self, means: Measured | GradAccumulator, check: GradientCheck, updates_done: Array
    ) -> StepReport:
        schedule, weight = self._objective.schedule, jnp.where(check.skips, 0, means.weight)
        rate = None if schedule is None else jnp.asarray(schedule(updates_done))
        extras, bad = means.extras or {}, means.bad_index
        return StepReport(means.loss, weight, check.norm, rate, check.faulty_param, extras, bad)

    def _optimized(
        self, state: S, path: str | None, grads: ArraysById, loss: Array, loss_fn: LossFn | None
    ) -> S:
        """Return the state after one update by the optimizer of the submodule at `path`."""
        optimizer = optax.with_extra_args_support(self._objective.optimizers[path])
        params = {id: x for id, x in _at_full_precision(state).items() if id in grads}
        grads = {id: grads[id].astype(x.dtype) for id, x in params.items()}
        search = {"value_fn": lambda x: loss_fn(_rounded(x, state.model))[0]} if loss_fn else {}
        states: Any = state.optimizer_state
        updates, own = optimizer.update(
            grads,
            states if path is None else states[path],
            params,
            value=loss,
            grad=grads,
            **search,
        )
        params, masters = optax.apply_updates(params, updates), state.master_weights
        return state.replace(
            model=state.model.with_params(_rounded(params, state.model)),
            optimizer_state=own if path is None else states | {path: own},
            master_weights=masters and {id: params.get(id, x) for id, x in masters.items()},
        )

    def _counted(self, state: TrainState, updates_done: Array, norm: Array) -> TrainState:
        """Add an update to the moving average of the weights, and its gradient norm to the sums."""
        average = state.average
        if (decay := self._options.ema_decay) is not None:
            # As in Adam, the first steps are weighted up, so that the start counts nowhere.
            share = (1 - decay) / -jnp.expm1((updates_done + 1) * jnp.log1p(decay - 1))
            latest = _changing_floats(state.model) | _at_full_precision(state)
            average = jax.tree.map(_toward(share), average, latest)
        totals = state.totals.add([GRADIENT_NORM], {GRADIENT_NORM.name: jnp.stack([norm, 1])})
        return state.replace(average=average, totals=totals)


def next_key_of(state: TrainState) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.batches)


def gradients(
    loss_fn: LossFn, params: ArraysById, scale: LossScale | None
) -> tuple[ArraysById, Forward]:
    """Return them in at least float32, and without the loss scale."""

    def scaled(params: ArraysById) -> tuple[Array, Forward]:
        loss, others = loss_fn(params)
        return loss * (1 if scale is None else scale.factor), others

    grads, others = jax.grad(scaled, has_aux=True)(params)
    grads = jax.tree.map(upcast, grads)
    return (grads if scale is None else {id: x / scale.factor for id, x in grads.items()}), others


def _at_full_precision(state: TrainState) -> ArraysById:
    """Return the weights that the optimizer updates. One that a user's loop has set stays so."""
    params = state.model.params()
    return params | {
        id: jnp.where(master.astype(params[id].dtype) == params[id], master, upcast(params[id]))
        for id, master in (state.master_weights or {}).items()
    }


def _rounded(params: ArraysById, model: Module) -> ArraysById:
    return {id: params[id].astype(x.dtype) for id, x in model.params().items() if id in params}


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
    means = old.extras or {}
    extras = {name: _toward(share)(means.get(name, x), x) for name, x in (new.extras or {}).items()}
    bad = first_bad_index(old.bad_index, new.bad_index)
    return GradAccumulator(grads, loss, weight, rollback, extras, bad)


def _toward(share: Array) -> Callable[[Array, Array], Array]:
    def moved(old: Array, new: Array) -> Array:
        return jnp.where(old == new, old, old + share * (new - old)).astype(old.dtype)

    return moved


def _changing_floats(model: Module) -> ArraysById:
    states = [leaf for leaf in FlatModule(model).variables(State) if not leaf.content.frozen]
    arrays = model.params() | {leaf.id: leaf.array for leaf in states if is_float(leaf.array)}
    return {id: upcast(array) for id, array in arrays.items()}
