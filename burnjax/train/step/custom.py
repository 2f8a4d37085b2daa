"""A training step of the user's own, which may update several models with several optimizers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from burnjax._utils.padding import knowing_padding
from burnjax.core.dtypes import describe
from burnjax.core.errors import suggest
from burnjax.ops._internal import first_bad_index, watching_indices
from burnjax.train.batches.fields import common_rows
from burnjax.train.output import Loss, Output, checked_output, measure, with_padded_targets
from burnjax.train.step.objective import params_under
from burnjax.train.step.pure import GradientCheck, PureSteps, gradients, next_key_of
from burnjax.train.step.state import StepReport, TrainState


class _StateInStep(TrainState):
    """It carries what the step's updates have found through the user's `scan` and `cond`."""

    checks: Any = None  # A `GradientCheck` with the sum of their norms, and the first fault.
    updates: Any = None  # Their number.
    bad_index: Any = None  # Their first.


class CustomSteps(PureSteps):
    """Runs the objective's `train_step` in place of the one update on its loss."""

    def train(
        self, state: TrainState, batch: Any, rows: Array | None
    ) -> tuple[TrainState, StepReport]:
        assert self._objective.train_step is not None
        checks = GradientCheck(jnp.zeros(()), jnp.bool(False), jnp.int32(-1))
        start = _StateInStep(**vars(state), checks=checks, updates=jnp.int32(0))
        start = start.replace(batches=state.batches + 1, bad_index=jnp.zeros(4, jnp.int32))
        with knowing_padding(batch) as plain:
            arguments = start, plain, next_key_of(state), self._update_part
            result, bad = watching_indices(
                functools.partial(self._objective.train_step, *arguments)
            )
            end, output = _checked_result(result, start)
            output = with_padded_targets(checked_output(output, common_rows(batch), any_rows=True))
        measured = measure(output, self._objective.metrics, None)
        measured = measured._replace(bad_index=first_bad_index(end.bad_index, bad))
        check = end.checks._replace(norm=end.checks.norm / jnp.maximum(end.updates, 1))
        new = TrainState(**{name: getattr(end, name) for name in vars(state)})
        new = new.replace(totals=state.totals.add(self.batch_metrics, measured.sums))
        new = self._counted(new, state.step, check.norm)
        if state.loss_scale is not None:
            new = new.replace(totals=optax.tree.where(check.skips, state.totals, new.totals))
        return new.replace(step=state.step + 1), self._report(measured, check, state.step)

    def _update_part(
        self, state: TrainState, loss: Loss, batch: Any, optimizer: str | None = None
    ) -> tuple[TrainState, Output]:
        """The `update` that `train_step` gets."""
        if not isinstance(state, _StateInStep):
            raise TypeError(
                f"update got a {type(state).__name__} first, but expected train_step's state, as "
                "in `state, output = update(state, loss, batch)`."
            )
        if optimizer not in self._objective.optimizers:
            names = [*filter(None, self._objective.optimizers)]
            wanted = (
                f"its name. {suggest(optimizer, names)}" if names else "none: there is only one."
            )
            raise ValueError(f"update got optimizer={optimizer!r}, but expected {wanted}")
        loss_fn, scale = self._loss_fn(loss, state, batch, None), state.loss_scale
        params = params_under(state.model, optimizer)
        grads, (output, model, bad) = gradients(loss_fn, params, scale)
        mean = measure(output, (), None).loss
        check = GradientCheck.of(state, grads, mean)
        new = self._optimized(state.replace(model=model), optimizer, grads, mean, loss_fn)
        new = check.chosen(new, state).replace(checks=_joined(state.checks, check))
        new = new.replace(bad_index=first_bad_index(state.bad_index, bad))
        return new.replace(batches=state.batches + 1, updates=state.updates + 1), output


def _joined(old: GradientCheck, new: GradientCheck) -> GradientCheck:
    fault = jnp.where(old.faulty_param < 0, new.faulty_param, old.faulty_param).astype(jnp.int32)
    return GradientCheck(old.norm + new.norm.astype(old.norm.dtype), old.skips | new.skips, fault)


def _checked_result(result: object, start: _StateInStep) -> tuple[_StateInStep, object]:
    """A state that changed its structure would compile each step anew, and could not resume."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], _StateInStep)):
        raise TypeError(
            f"train_step returned {result!r:.60}, but expected the state that it got, changed by "
            "update or replace, and a train.Output."
        )
    old, new = (dict(jax.tree.leaves_with_path(state)) for state in (start, result[0]))
    for path in {**old, **new}:
        before, after = describe(old.get(path)), describe(new.get(path))
        if before != after:
            raise TypeError(
                f"train_step changed state{jax.tree_util.keystr(path)} from {before} to {after}, "
                "but each array must keep its place, shape and dtype."
            )
    if jax.tree.structure(start) != jax.tree.structure(result[0]):  # type: ignore[operator]
        raise TypeError(
            "train_step changed a static field or the mode of the model, but it may change only "
            "arrays. Keep what changes in a burnjax.State."
        )
    return result[0], result[1]
