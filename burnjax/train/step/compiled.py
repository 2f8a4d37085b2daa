"""The Learner's steps, compiled for its devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from burnjax.core import Module, State
from burnjax.core.flatten import FlatModule
from burnjax.core.sharding import FSDP_AXIS
from burnjax.metrics import Metric
from burnjax.metrics._internal import RowMetric, Totals
from burnjax.ops._internal import autocasting
from burnjax.train.distributed import DeviceMesh
from burnjax.train.memory import check_program
from burnjax.train.mixed_precision import with_compute_dtype
from burnjax.train.options import LearnerOptions
from burnjax.train.output import Measured, measure
from burnjax.train.step.custom import CustomSteps
from burnjax.train.step.objective import Objective
from burnjax.train.step.pure import EVALUATION_STREAM, ROLLOUT_STREAM, PureSteps, zero_accumulator
from burnjax.train.step.state import GradAccumulator, StepReport, TrainState

_AUTOTUNING_FOLDER = "autotuning"


@dataclasses.dataclass
class _BatchStep:
    """Its first call is refused if it needs more memory than there is."""

    jitted: Any
    others: dict[str, Module]
    check: Callable[[Any], None] | None

    def lower(self, *args: Any) -> Any:
        return self.jitted.lower(*args, others=self.others)

    def __call__(self, *args: Any) -> Any:
        if self.check is not None:
            self.check(self.lower(*args).compile())  # The call then reuses that program.
            self.check = None
        return self.jitted(*args, others=self.others)


class CompiledSteps:
    """The steps, compiled for a mesh. Each keeps the state where it belongs, and donates it.

    A step computes on the first `size` rows of a batch. The others only evened out its shares.
    `rows` marks the real ones of a padded batch.
    """

    def __init__(
        self,
        objective: Objective,
        options: LearnerOptions,
        mesh: DeviceMesh,
        directory: Path | None,
    ) -> None:
        self.objective, self.options, self.mesh = objective, options, mesh
        gather = mesh.gathered_along_fsdp if FSDP_AXIS in mesh.sizes else None
        steps = PureSteps if objective.train_step is None else CustomSteps
        self.pure = steps(objective, options, gather)
        # In an evaluation, the host gathers the former's scores, and the devices sum the latter.
        self.ranking_metrics = [x for x in objective.metrics if isinstance(x, RowMetric)]
        self.summed_metrics = [x for x in self.pure.batch_metrics if not isinstance(x, RowMetric)]
        flags = _deterministic_options(directory) if options.deterministic else None
        jit = functools.partial(jax.jit, compiler_options=flags)
        # A teacher or a reference is an argument. As a constant, it would be compiled in.
        keywords = objective.loss.keywords if isinstance(objective.loss, functools.partial) else {}
        others = {
            name: DeviceMesh.declared(mesh.mesh, x).put_weights(x)
            for name, x in keywords.items()
            if isinstance(x, Module)
        }

        def on_batch(step: Callable[..., Any]) -> Callable[..., Any]:
            compiled = jit(step, donate_argnums=0, static_argnames="size")
            return _BatchStep(compiled, others, functools.partial(check_program, mesh, options))

        self._init_step = jax.jit(self._init)
        self._init_in_place = jax.jit(self._init, donate_argnums=0)
        self.train_step: Callable[..., Any] = on_batch(self._train)
        self.accumulate_step: Callable[..., Any] = on_batch(self._accumulate)
        self.eval_step: Callable[..., Any] = on_batch(self._evaluate)
        self.predict_step = jit(self._predict, static_argnames="size")
        self.update_step = jit(self._apply, donate_argnums=0)
        self.zero_grads = jax.jit(self._zero_grads, keep_unused=True)

    def start(self, model: Module, seed: int, *, consumes: bool = False) -> TrainState:
        """With `consumes`, the state takes the place of the model's arrays, which are deleted."""
        placed = self.mesh.put_weights(self.mesh.from_first(model))
        init = self._init_in_place if consumes else self._init_step
        state: TrainState = jax.block_until_ready(init(placed, np.uint32(seed)))
        for array in jax.tree.leaves(model) if consumes else ():
            if isinstance(array, Array):  # XLA cannot take over all, such as those on the host.
                array.delete()
        return state

    def rollout(self, model: Module, batch: Any, seed: int, *place: int) -> Sequence[Any]:
        """Return the batches that the rollout makes of one, at that place in the run."""
        assert self.objective.rollout is not None
        key = functools.reduce(jax.random.fold_in, (ROLLOUT_STREAM, *place), jax.random.key(seed))
        is_mixed = (precision := self.options.precision) != "float32"
        with autocasting(is_mixed):
            model = with_compute_dtype(model, precision) if is_mixed else model
            batches = self.objective.rollout(model.valid(), batch, key)
        if not isinstance(batches, list) or not batches:
            raise TypeError(
                f"The rollout returned {batches!r:.60}, but expected a list of batches."
            )
        return batches

    def zero_totals(self, metrics: Sequence[Metric]) -> Totals:
        return self.mesh.replicate(Totals.start(metrics))

    def _sharded(self, state: TrainState) -> TrainState:
        """Keep each part where it belongs, so that the next step reuses the program."""
        small = {"key_data": state.key_data, "totals": state.totals}
        large = self.mesh.split(state.replace(**dict.fromkeys(small)))
        return large.replace(**self.mesh.gathered(small))

    def _gathered(self, state: TrainState) -> TrainState:
        return state.replace(model=self._with_whole_states(state.model))

    def _with_whole_states(self, model: Module) -> Module:
        """Left with split arrays, XLA may gather the activations instead."""
        flat = FlatModule(model)
        return flat.with_arrays(self.mesh.gathered({x.id: x.array for x in flat.variables(State)}))

    def _init(self, model: Module, seed: Any) -> TrainState:
        return self._sharded(self.pure.init(model, seed))

    def _train(
        self,
        state: TrainState,
        batch: Any,
        rows: Array | None,
        size: int | None,
        others: Any = None,
    ) -> tuple[TrainState, StepReport]:
        pure = self.pure.with_loss_keywords(others)
        state, report = pure.train(self._gathered(state), *_first(size, (batch, rows)))
        return self._sharded(state), report

    def _accumulate(
        self,
        state: TrainState,
        batch: Any,
        rows: Array | None,
        size: int | None,
        others: Any = None,
    ) -> tuple[TrainState, Measured]:
        """Extras and a bad index go to the host, since a step's first zeros lack them."""
        pure = self.pure.with_loss_keywords(others)
        state, measured = pure.accumulate(self._gathered(state), *_first(size, (batch, rows)))
        pending = state.pending and state.pending._replace(extras=None, bad_index=None)
        return self._sharded(state.replace(pending=pending)), self.mesh.gathered(
            measured._replace(sums={})
        )

    def _apply(self, state: TrainState) -> tuple[TrainState, StepReport, GradAccumulator]:
        """The next step's zeros take over the buffers of this one's gradient."""
        state, report = self.pure.update(state)
        return self._sharded(state), report, self._zero_grads(state)

    def _zero_grads(self, state: TrainState) -> GradAccumulator:
        return self.mesh.split(zero_accumulator(state))

    def _evaluate(
        self,
        totals: Totals,
        model: Module,
        batch: Any,
        rows: Array | None,
        size: int | None,
        draw: Array,
        others: Any = None,
    ) -> tuple[Totals, Measured]:
        """`draw` holds the seed and the batch's number, so each evaluation gets the same keys."""
        key = jax.random.fold_in(jax.random.key(draw[0]), EVALUATION_STREAM)
        model, (batch, rows) = self._with_whole_states(model).valid(), _first(size, (batch, rows))
        key = jax.random.fold_in(key, draw[1])
        loss = self.pure.with_loss_keywords(others).loss
        output, _, bad = self.pure.forward(loss, model, batch, rows, key)
        measured = measure(output, self.objective.metrics, rows, exact=True)
        totals = totals.add(self.summed_metrics, measured.sums)
        scores = {metric.name: measured.sums[metric.name] for metric in self.ranking_metrics}
        return self.mesh.gathered((totals, measured._replace(sums=scores, bad_index=bad)))

    def _predict(self, model: Module, batch: Any, rows: Array | None, size: int | None) -> Any:
        model, (batch, rows) = self._with_whole_states(model).valid(), _first(size, (batch, rows))
        forward = self.pure.forward(self.objective.loss, model, batch, rows, jax.random.key(0))
        return self.mesh.gathered(forward.output.predictions)


def _first(size: int | None, arrays: Any) -> Any:
    return jax.tree.map(lambda x: x if size is None or len(x) == size else x[:size], arrays)


def _deterministic_options(directory: Path | None) -> dict[str, Any]:
    """Return XLA's options for a step that gives the same bits wherever it is compiled.

    Only a GPU needs any: it sums with atomics, and picks its kernels by timing them.
    """
    if jax.default_backend() != "gpu":
        return {}
    options: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}
    if directory is None:  # With nowhere to keep the results, nothing may be timed.
        return options | {"xla_gpu_deterministic_ops": True}
    folder = directory.resolve() / _AUTOTUNING_FOLDER
    return options | {"xla_gpu_per_fusion_autotune_cache_dir": str(folder)}
