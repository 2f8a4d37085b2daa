"""Finding out why a run is no longer finite."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from burnjax.core import InputError, Module, apply
from burnjax.train.scoring import Loss

_ADVICE = "Lower the learning rate, clip the gradients, or look for extreme values in the data."


class DivergenceError(RuntimeError):
    """The loss, a gradient or a weight is no longer finite."""


class BadIndexError(InputError, IndexError):
    """A label or a token is out of range."""


def check_indices(loss: Loss, model: Module, batches: Iterable[Any], where: str) -> None:
    """Run the loss on the host's batches and the model's shapes, so each op checks its indices."""

    def run(batch: Any, model: Module, key: jax.Array) -> None:
        with jax.ensure_compile_time_eval():
            apply(loss, model, jax.tree.map(jax.numpy.asarray, batch), key=key)

    for batch in batches:
        try:
            jax.eval_shape(functools.partial(run, batch), model, jax.random.key(0))
        except IndexError as error:
            raise BadIndexError(f"Bad data {where}: {error}") from None
        except Exception:  # This only explains a fault, and must not take its place.
            continue


def divergence(what: str, batches: Iterable[Any] = ()) -> DivergenceError:
    arrays = jax.tree.leaves(list(batches))
    if any(not np.isfinite(array).all() for array in arrays):
        return DivergenceError(f"{what} Its batch holds NaN or infinity. Fill or drop those rows.")
    return DivergenceError(f"{what} {_ADVICE}")


def not_finite(arrays: Mapping[str, Any]) -> list[str]:
    with np.errstate(invalid="ignore"):
        return [name for name, array in arrays.items() if not np.isfinite(array).all()]


def check_weights(arrays: Mapping[str, Any], excused: Collection[str], step: int) -> None:
    """Arrays that held an infinity from the start, as a mask may, are `excused`."""
    for name in not_finite(arrays):
        if name not in excused:
            raise divergence(f"{name!r} stopped being finite by step {step}.")
