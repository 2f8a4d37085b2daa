"""A Learner's steps, compiled for one placement."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.core import Module
from burnjax.core.dtypes import widen
from burnjax.metrics.totals import Totals
from burnjax.train.placement import Placement
from burnjax.train.scoring import Scorer
from burnjax.train.step import Pending, Step, StepReport, TrainState


class Programs:
    def __init__(self, step: Step, scorer: Scorer, placement: Placement) -> None:
        self.step, self.scorer, self.placement = step, scorer, placement
        donating: Callable[..., Any] = functools.partial(jax.jit, donate_argnums=0)
        self._compiled_init = jax.jit(self._init)
        self.train, self.accumulate = donating(self._train), donating(self._accumulate)
        self.update, self.evaluate = donating(self._update), donating(self._evaluate)
        self.zero_pending = jax.jit(self._zero_pending, keep_unused=True)

    def start(self, model: Module, seed: int) -> TrainState:
        placed = self.placement.put_state(self.placement.from_first(model))
        state: TrainState = self._compiled_init(placed, np.uint32(seed))
        return state

    def reset(self, state: TrainState) -> TrainState:
        return state.replace(totals=self.placement.put_state(self.step.reset(state).totals))

    def no_totals(self) -> Totals:
        return self.placement.put_state(Totals.start(self.scorer.metrics))

    def _init(self, model: Module, seed: Array) -> TrainState:
        return self.placement.settled(self.step.init(model, seed))  # type: ignore[arg-type]

    def _train(self, state: TrainState, batch: Any, rows: Array) -> tuple[TrainState, StepReport]:
        state = state.replace(model=self.placement.gathered(state.model))
        return self.placement.settled(self.step(state, batch, rows))

    def _accumulate(self, state: TrainState, batch: Any, rows: Array) -> TrainState:
        state = state.replace(model=self.placement.gathered(state.model))
        return self.placement.settled(self.step.accumulate(state, batch, rows))

    def _update(self, state: TrainState) -> tuple[TrainState, StepReport]:
        return self.placement.settled(self.step.update(state))

    def _zero_pending(self, model: Module) -> Pending:
        """Starting from zeros lets a step's first batch share the program of the others."""
        grads = {id: jnp.zeros_like(widen(x)) for id, x in model.params().items()}
        return self.placement.settled(Pending(grads, jnp.zeros(()), jnp.zeros(())))

    def _evaluate(self, totals: Totals, model: Module, *batch: Any) -> tuple[Totals, Array]:
        model = self.placement.gathered(model)
        return self.placement.settled(self.scorer.evaluate(totals, model, *batch))
