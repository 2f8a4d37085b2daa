"""The fingerprint by which a resume notices other data, or another model, loss or optimizer.

A loss and an optax optimizer are closures, whose settings cannot be read, and whose traced programs
change with JAX's version, the devices and a longer schedule. So what they compute is compared.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from burnjax.core import Module
from burnjax.core.flatten import FlatModule, KeyPath, dotted
from burnjax.train.batches.checksums import (
    checksum_in_memory,
    checksum_of_arrays,
    checksum_of_items,
)
from burnjax.train.batches.prefetch import Batch, Prefetcher
from burnjax.train.step.compiled import CompiledSteps
from burnjax.train.step.objective import Objective, params_under
from burnjax.train.step.state import TrainState

# Checkpoints hold what these give, so they never change.
_BATCHES, _SCHEDULE_STEPS = 3, [10**power for power in range(7)]
_GRADIENTS = (30.0, -0.2, 1.0)  # Unequal, so that clipping and momentum show.


class Fingerprint:
    """Checkpoints store `facts`. Taking them uses up the buffers of `state`, the run's first."""

    def __init__(
        self, steps: CompiledSteps, state: TrainState, train: Prefetcher, valid: Prefetcher | None
    ) -> None:
        options, objective, model = steps.options, steps.objective, state.model
        self._loaders = loaders = {"training": train, "validation": valid}
        # Other devices and kernels round the first step otherwise.
        self._tolerance = 0.01 if options.precision == "float32" else 0.05
        first, rate = train.peek(_BATCHES), objective.schedule
        takes_step = first and not train.is_raw  # Other devices would sample other completions.
        shares_loader = valid is not None and valid.loader is train.loader
        self.facts: dict[str, Any] = {
            "epochs": options.epochs,
            "max_steps": options.max_steps,
            "model": _hyperparameters(model),
            "weights": checksum_of_arrays(map(steps.mesh.to_host, jax.tree.leaves(model))),
            "updates": _first_updates(objective, model),
            "optimizers": len(objective.optimizers),
            "rates": [float(rate(jnp.int32(at))) for at in _SCHEDULE_STEPS] if rate else [],
            "in_memory": {name: x and checksum_in_memory(x.loader) for name, x in loaders.items()},
            "items": {name: x and checksum_of_items(x.loader) for name, x in loaders.items()},
            "training": _checksum(train, first),
            "validation": valid
            and _checksum(valid, first if shares_loader else valid.peek(_BATCHES)),
            "first_step": _first_step(steps, state, train.placed(first[0])) if takes_step else [],
        }

    def changes_since(self, old: Mapping[str, Any]) -> list[str]:
        """A fact that either side lacks is not compared."""
        if not old:
            return []
        new = self.facts
        changes = changed_shared_settings(old["model"], new["model"])
        for split in filter(lambda split: self._has_other_data(split, old), self._loaders):
            changes.append(f"The {split} data is not what the run began with.")
        # A longer run may stretch its schedule, which leaves only each first update alike.
        count = new["optimizers"] if _is_longer(old, new) else None
        if _differ(old["updates"][:count], new["updates"][:count], 1e-4) or (
            count is None and _differ(old["rates"], new["rates"], 1e-4)
        ):
            changes.append("The optimizer has another learning rate, schedule or other setting.")
        has_same_start = all(old[name] == new[name] for name in ("weights", "training"))
        before, now = old.get("first_step", []), new["first_step"]
        if has_same_start and not changes and _differ(before, now, self._tolerance):
            changes.append(
                "The loss or the model computes something else: the first batch gave a loss of "
                "{:.4g} and a gradient norm of {:.4g}, and now gives {:.4g} and {:.4g}.".format(
                    *before, *now
                )
            )
        return changes

    def _has_other_data(self, split: str, old: Mapping[str, Any]) -> bool:
        held = old.get("in_memory", {}).get(split), self.facts["in_memory"][split]
        if None not in held and held[0] != held[1]:
            return True
        batches, new = self._loaders[split], self.facts[split]
        before, now = old.get("items", {}).get(split), self.facts["items"][split]
        # Items that differ between two reads are augmented at random, and prove nothing.
        if batches and before and now and before != now == checksum_of_items(batches.loader):
            return True
        if new == old[split] or batches is None or old[split] is None:
            return bool(new != old[split])
        # Other batches prove nothing if the loader shuffles or augments by its own random state.
        if batches.is_one_pass or batches.has_iterator_state:
            return batches.has_iterator_state  # It would have repeated its own order.
        return all(_checksum(batches, batches.peek(_BATCHES)) == new for _ in range(3))


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {old.get(name)!r}, and is now {new.get(name)!r}."
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def changed_shared_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return changed_settings(*({x: each[x] for x in old if x in new} for each in (old, new)))


def _is_longer(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    before, now = old.get("max_steps"), new["max_steps"]
    if before is None and now is None:
        return bool(new["epochs"] > old["epochs"])
    return before is None or now is None or bool(now > before)


def _differ(old: Sequence[float], new: Sequence[float], tolerance: float) -> bool:
    return any(
        math.isfinite(a + b) and not math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12)
        for a, b in zip(old, new, strict=False)
    )


def _checksum(source: Prefetcher, batches: list[Any]) -> int:
    return functools.reduce(lambda start, batch: source.checksum(batch, start), batches, 0)


def _first_step(steps: CompiledSteps, state: TrainState, batch: Batch) -> list[float]:
    """Return the loss and the gradient norm, from the programs that the run compiles anyway."""
    if steps.options.accumulate == 1:
        report = steps.train_step(state, *batch.for_step)[1]
    else:
        state = state.replace(pending=steps.zero_grads(state))
        report = steps.update_step(steps.accumulate_step(state, *batch.for_step)[0])[1]
    return [float(report.loss), float(report.gradient_norm)]


def _hyperparameters(model: Module) -> dict[str, Any]:
    found: dict[str, Any] = {"The number of trainable arrays": len(model.params())}

    def note(path: KeyPath, value: Any) -> None:
        if isinstance(value, bool | int | float) and value == value:
            found[f"model.{dotted(path)}"] = value

    FlatModule(model, note)
    return found


def _first_updates(objective: Objective, model: Module) -> list[float]:
    """Each optimizer's first, then each one's second, and so on."""
    named = sorted(objective.optimizers.items(), key=lambda item: item[0] or "")
    sizes = [_updates(optimizer, params_under(model, path)) for path, optimizer in named]
    return [size for each in zip(*sizes, strict=False) for size in each]


def _updates(optimizer: optax.GradientTransformation, like: Mapping[str, Any]) -> list[float]:
    """Return the sizes of the first updates, for made-up gradients of a miniature of the model."""
    params = {id: jnp.ones((1,) * x.ndim) for id, x in like.items()}
    optimizer, sizes = optax.with_extra_args_support(optimizer), []

    def value_fn(params: optax.Params) -> Any:
        return optax.tree.norm(params, squared=True) / 2

    try:
        state = optimizer.init(params)
        for gradient in _GRADIENTS:
            grads = optax.tree.full_like(params, gradient)
            extras = {"value": value_fn(params), "grad": grads, "value_fn": value_fn}
            updates, state = optimizer.update(grads, state, params, **extras)
            sizes.append(sum(np.abs(x).sum(dtype=float) for x in jax.device_get(updates).values()))
    except Exception:  # It holds arrays of the real shapes, such as a mask for pruning.
        return []
    return sizes
