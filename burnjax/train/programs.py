"""A Learner's steps, compiled for one placement."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax.core import Module
from burnjax.core.dtypes import upcast
from burnjax.metrics.accumulator import Totals
from burnjax.train.distributed import DeviceMesh
from burnjax.train.scoring import Scorer
from burnjax.train.step import GradAccumulator, Step, StepReport, TrainState


class Programs:
    def __init__(self, step: Step, scorer: Scorer, mesh: DeviceMesh) -> None:
        self.step, self.scorer, self.mesh = step, scorer, mesh
        donating: Callable[..., Any] = functools.partial(jax.jit, donate_argnums=0)
        self._compiled_init = jax.jit(self._init)
        self.train, self.accumulate = donating(self._train), donating(self._accumulate)
        self.update, self.evaluate = donating(self._update), donating(self._evaluate)
        self.zero_pending = jax.jit(self._zero_pending, keep_unused=True)

    def start(self, model: Module, seed: int) -> TrainState:
        placed = self.mesh.put_weights(self.mesh.from_first(model))
        state: TrainState = self._compiled_init(placed, np.uint32(seed))
        return state

    def reset(self, state: TrainState) -> TrainState:
        return state.replace(totals=self.mesh.put_whole(self.step.reset(state).totals))

    def no_totals(self) -> Totals:
        return self.mesh.put_whole(Totals.start(self.scorer.metrics))

    def _settled(self, state: TrainState) -> TrainState:
        """Keep each part where it belongs, so that the next step reuses the program."""
        small = {"key_data": state.key_data, "totals": state.totals}
        large = self.mesh.split(state.replace(**dict.fromkeys(small)))
        return large.replace(**self.mesh.gathered(small))

    def _joined(self, state: TrainState) -> TrainState:
        """Left with split weights, XLA may gather the activations instead."""
        return state.replace(model=self.mesh.gathered(state.model))

    def _init(self, model: Module, seed: Any) -> TrainState:
        return self._settled(self.step.init(model, seed))

    def _train(self, state: TrainState, batch: Any, rows: Array) -> tuple[TrainState, StepReport]:
        state, report = self.step(self._joined(state), batch, rows)
        return self._settled(state), report

    def _accumulate(self, state: TrainState, batch: Any, rows: Array) -> TrainState:
        return self._settled(self.step.accumulate(self._joined(state), batch, rows))

    def _update(self, state: TrainState) -> tuple[TrainState, StepReport, GradAccumulator]:
        """The next step's zeros take over the buffers of this one's gradient."""
        state, report = self.step.update(state)
        return self._settled(state), report, self._zero_pending(state.model)

    def _zero_pending(self, model: Module) -> GradAccumulator:
        """Starting from zeros lets a step's first batch share the program of the others."""
        grads = {id: jnp.zeros_like(upcast(x)) for id, x in model.params().items()}
        return self.mesh.split(GradAccumulator(grads, jnp.zeros(()), jnp.zeros(())))

    def _evaluate(self, totals: Totals, model: Module, *batch: Any) -> tuple[Totals, Array]:
        model = self.mesh.gathered(model)
        return self.mesh.gathered(self.scorer.evaluate(totals, model, *batch))
