"""The fingerprint by which a resume notices other data, or another model, loss or optimizer.

It holds behaviour, not code, so that it outlasts a new JAX, other devices and a tidied script.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from burnjax.core import Module
from burnjax.core.flatten import FlatModule, KeyPath, dotted
from burnjax.train.checkpoint.resume import changed_settings
from burnjax.train.distributed import CompiledSteps
from burnjax.train.objective import Objective, params_under
from burnjax.train.options import LearnerOptions
from burnjax.train.prefetch import Prefetcher, checksum_of_arrays, checksum_of_batches
from burnjax.train.state import TrainState

_BATCHES, _REREADS = 3, 3
_GRADIENTS = (30.0, -0.2, 1.0)  # Unequal, so that clipping and momentum show.
_SCHEDULE_STEPS = [10**power for power in range(7)]


@dataclasses.dataclass
class Fingerprint:
    """`facts` is stored. A fact that either side lacks is not compared."""

    facts: dict[str, Any]
    loaders: Mapping[str, Prefetcher | None]
    tolerance: float  # Other devices and kernels round the first step otherwise.

    @classmethod
    def take(
        cls,
        objective: Objective,
        options: LearnerOptions,
        steps: CompiledSteps,
        state: TrainState,
        train: Prefetcher,
        valid: Prefetcher | None,
    ) -> "Fingerprint":
        """This takes a step from the first `state`, whose buffers it uses up."""
        weights, rate = jax.tree.leaves(state.model), objective.schedule
        facts: dict[str, Any] = {
            "epochs": options.epochs,
            "max_steps": options.max_steps,
            "model": _hyperparameters(state.model),
            "weights": checksum_of_arrays(map(steps.mesh.to_host, weights)),
            "updates": _first_updates(objective, state.model),
            "optimizers": len(objective.optimizers),
            "rates": [float(rate(jnp.int32(at))) for at in _SCHEDULE_STEPS] if rate else [],
        }
        first = train.peek(_BATCHES)
        facts["training"] = checksum_of_batches(first)
        if valid is None or valid.loader is train.loader:
            facts["validation"] = None if valid is None else facts["training"]
        else:
            facts["validation"] = checksum_of_batches(valid.peek(_BATCHES))
        if first:
            report = steps.step_once(state, train.placed(first[0]).for_step, options.accumulate > 1)
            facts["first_step"] = [float(report.loss), float(report.gradient_norm)]
        tolerance = 0.01 if options.precision == "float32" else 0.05
        return cls(facts, {"training": train, "validation": valid}, tolerance)

    def changes_since(self, old: Mapping[str, Any]) -> list[str]:
        if not old:
            return []
        new = self.facts
        shared = [name for name in old["model"] if name in new["model"]]
        changes = changed_settings(*({x: each["model"][x] for x in shared} for each in (old, new)))
        for split in self.loaders:
            if self._has_other_data(split, old[split]):
                changes.append(f"The {split} data is not what the run began with.")
        # A longer run may stretch its schedule, which leaves only the first update alike.
        count = new["optimizers"] if _is_longer(old, new) else None
        if _differ(old["updates"][:count], new["updates"][:count], 1e-4) or (
            count is None and _differ(old["rates"], new["rates"], 1e-4)
        ):
            changes.append("The optimizer has another learning rate, schedule or other setting.")
        has_same_start = all(old[name] == new[name] for name in ("weights", "training"))
        before, now = (each.get("first_step", []) for each in (old, new))
        if has_same_start and not changes and _differ(before, now, self.tolerance):
            changes.append(
                "The loss or the model computes something else: the first batch gave a loss of "
                "{:.4g} and a gradient norm of {:.4g}, and now gives {:.4g} and {:.4g}.".format(
                    *before, *now
                )
            )
        return changes

    def _has_other_data(self, split: str, old: int | None) -> bool:
        batches, new = self.loaders[split], self.facts[split]
        if new == old or batches is None or old is None:
            return bool(new != old)
        # A loader that shuffles or augments by a random state of its own shows nothing.
        if batches.is_one_pass or batches.has_iterator_state:
            return batches.has_iterator_state  # It would have repeated its own order.
        return all(checksum_of_batches(batches.peek(_BATCHES)) == new for _ in range(_REREADS))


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
