"""A training step of the user's own, which may update several models with several optimizers."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from burnjax.core.dtypes import describe
from burnjax.core.errors import suggest
from burnjax.optim._internal import global_norm
from burnjax.train.batch_fields import common_rows
from burnjax.train.distributed import CompiledSteps
from burnjax.train.objective import params_under
from burnjax.train.output import Loss, Output, checked_output, measure
from burnjax.train.state import StepReport, TrainState
from burnjax.train.step import gradients, next_key_of


class _Updates(NamedTuple):
    """What the updates of one step have found so far."""

    norms: Array  # The sum of their gradients' norms.
    taken: Array
    skipped: Array  # By loss scaling.
    faulty_param: Array

    @classmethod
    def none(cls) -> Self:
        return cls(jnp.zeros(()), jnp.int32(0), jnp.int32(0), jnp.int32(-1))

    def after(self, norm: Array, skips: Array, faulty_param: Array) -> "_Updates":
        return _Updates(
            self.norms + norm.astype(self.norms.dtype),
            self.taken + 1,
            self.skipped + skips,
            jnp.where(self.faulty_param < 0, faulty_param, self.faulty_param).astype(jnp.int32),
        )


class _StateInStep(TrainState):
    """It carries `updates` through the user's `scan` and `cond`."""

    updates: Any = None


class CustomSteps(CompiledSteps):
    """Runs the objective's `train_step` in place of the one update on its loss."""

    def __call__(
        self, state: TrainState, batch: Any, rows: Array | None = None
    ) -> tuple[TrainState, StepReport]:
        assert self._objective.train_step is not None
        start = _StateInStep(**vars(state), updates=_Updates.none())
        start = start.replace(batches=state.batches + 1)
        result = self._objective.train_step(start, batch, next_key_of(state), self._update_part)
        end, output = _checked_result(result, start)
        output = checked_output(output, common_rows(batch), any_rows=True)
        measured, updates = measure(output, self._objective.metrics, None), end.updates
        norm, skips = updates.norms / jnp.maximum(updates.taken, 1), updates.skipped > 0
        new = TrainState(**{name: getattr(end, name) for name in vars(state)})
        new = new.replace(totals=state.totals.add(self._batch_metrics, measured.sums))
        new = self._counted(new, state.step, norm)
        if state.loss_scale is not None:
            new = new.replace(totals=optax.tree.where(skips, state.totals, new.totals))
        report = StepReport(
            measured.loss,
            jnp.where(skips, 0, measured.weight),
            norm,
            self._learning_rate(state.step),
            updates.faulty_param,
            extras=measured.extras,
        )
        return new.replace(step=state.step + 1), report

    def _update_part(
        self, state: TrainState, loss: Loss, batch: Any, optimizer: str | None = None
    ) -> tuple[TrainState, Output]:
        if not isinstance(state, _StateInStep):
            raise TypeError(
                f"update got a {type(state).__name__} first, but expected train_step's state, as "
                "in `state, output = update(state, loss, batch)`."
            )
        if optimizer not in self._optimizers:
            names = [*filter(None, self._optimizers)]
            raise ValueError(
                f"update got optimizer={optimizer!r}, but expected "
                + (
                    f"its name. {suggest(optimizer, names)}"
                    if names
                    else "none: there is only one."
                )
            )
        loss_fn, scale = self._loss_fn(loss, state, batch, None), state.loss_scale
        grads, (model, output) = gradients(loss_fn, params_under(state.model, optimizer), scale)
        mean, norm = measure(output, (), None).loss, global_norm(grads)
        is_finite = jnp.array([norm.is_finite.get(id, True) for id in state.model.params()])
        new = self._optimized(state.replace(model=model), optimizer, grads, mean, loss_fn)
        skips = jnp.bool(False)
        if scale is not None:
            skips = scale.should_skip(is_finite.all() & jnp.isfinite(mean))
            new = optax.tree.where(skips, state, new).replace(loss_scale=scale.after(skips))
        faulty_param = jnp.where(is_finite.all() | skips, -1, is_finite.argmin())
        updates = state.updates.after(norm.value, skips, faulty_param)
        return new.replace(batches=state.batches + 1, updates=updates), output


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
