"""Divergence: finding out why a run is no longer finite."""

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from burnjax._utils.logging import logger
from burnjax._utils.padding import knowing_padding
from burnjax.core import Module, apply
from burnjax.core.flatten import FlatModule
from burnjax.core.sharding import is_spread
from burnjax.ops._internal import BadIndexError, describe_bad_index
from burnjax.train.distributed import DeviceMesh
from burnjax.train.output import Loss
from burnjax.train.step.state import StepReport

_ADVICE = "Lower the learning rate, clip the gradients, or look for extreme values in the data."


class DivergenceError(RuntimeError):
    """The loss, a gradient or a weight is no longer finite."""


def check_reported_index(bad_index: Any, where: str) -> None:
    if problem := describe_bad_index(bad_index):
        raise BadIndexError(f"Bad data {where}: {problem}")


def check_indices(loss: Loss, model: Module, batches: Iterable[Any], where: str) -> None:
    """Run the loss on the host's batches and the model's shapes, so each op checks its indices."""

    def run(batch: Any, model: Module, key: jax.Array) -> None:
        with (
            jax.ensure_compile_time_eval(),
            knowing_padding(jax.tree.map(jax.numpy.asarray, batch)) as arrays,
        ):
            apply(loss, model, arrays, key=key)

    for batch in batches:
        try:
            jax.eval_shape(functools.partial(run, batch), model, jax.random.key(0))
        except IndexError as error:
            raise BadIndexError(f"Bad data {where}: {error}") from None
        except Exception:  # This only explains a fault, and must not take its place.
            continue


def are_finite(arrays: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return all(np.isfinite(array).all() for array in jax.tree.leaves(arrays))


def divergence(what: str, batches: Sequence[Any] = ()) -> DivergenceError:
    if not are_finite(batches):
        return DivergenceError(f"{what} Its batch holds NaN or infinity. Fill or drop those rows.")
    return DivergenceError(f"{what} {_ADVICE}")


def explain(
    loss: Loss, model: Module, step: int, report: StepReport, batches: list[Any], may_skip: bool
) -> None:
    """Raise the reason why a step's loss or gradient is not finite, unless float16 is to blame."""
    check_indices(loss, model, batches, f"at step {step}")
    if may_skip and report.weight == 0 and report.faulty_param < 0 and are_finite(batches):
        logger.warning(
            "Skipped step %s, whose loss is %s in float16. If that recurs, use bfloat16.",
            step,
            report.loss,
        )
        return
    culprit = None if report.faulty_param < 0 else [*model.params()][report.faulty_param]
    if math.isfinite(report.loss):
        what = f"The gradient of {culprit!r} stopped being finite at step {step}."
    else:
        also = f", as did the gradient of {culprit!r}" if culprit else ""
        what = f"The loss stopped being finite at step {step}{also}."
    raise divergence(what, batches)


def weights_of(model: Module) -> dict[str, Any]:
    return {leaf.id: leaf.array for leaf in FlatModule(model).variables()}


def nonfinite_weights(model: Module, mesh: DeviceMesh) -> list[str]:
    """Every process calls this. The host holds one array at a time."""

    def is_finite(x: Any) -> bool:
        return bool(jax.numpy.isfinite(x).all()) if is_spread(x) else are_finite(mesh.to_host(x))

    return [id for id, x in weights_of(model).items() if not is_finite(x)]


def check_weights(nonfinite: Iterable[str], nonfinite_at_start: Collection[str], step: int) -> None:
    """An array may have held an infinity from the start, as a mask does."""
    for name in nonfinite:
        if name not in nonfinite_at_start:
            raise divergence(f"{name!r} stopped being finite by step {step}.")
