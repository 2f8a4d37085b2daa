"""The training state: what a step passes along, and what it reports."""

from typing import NamedTuple

import optax
from flax import struct
from jax import Array

from burnjax.core import Module
from burnjax.core.flatten import FlatModule
from burnjax.metrics._internal import Totals
from burnjax.train.mixed_precision import LossScale

ArraysById = dict[str, Array]


class Rollback(NamedTuple):
    """What a step's batches change, as it was before them, in case loss scaling skips the step."""

    states: ArraysById
    totals: Totals
    is_set: Array


class GradAccumulator(NamedTuple):
    """The weighted means over the batches since the last update, and their whole weight."""

    grads: ArraysById
    loss: Array
    weight: Array
    rollback: Rollback | None = None
    extras: ArraysById | None = None
    bad_index: Array | None = None


class TrainState(struct.PyTreeNode):
    """All that a `Step` reads and changes, as one pytree. A checkpoint stores it.

    Attributes:
        model: With the latest weights.
        optimizer_state: optax's, over `model.params()`. With a dict of optimizers, a dict of those.
        step: The number of updates so far.
        batches: The number of batches so far, which is folded into the random key.
        key_data: The random key's words.
        totals: The metrics' sums.
        average: The exponential moving average (EMA) of the weights, if one is kept.
        loss_scale: The state of dynamic loss scaling, in float16.
        pending: The gradient accumulated since the last update.
        master_weights: Float32 copies of any 16-bit weights, in which small updates add up.
    """

    model: Module
    optimizer_state: optax.OptState
    step: Array
    batches: Array
    key_data: Array
    totals: Totals
    average: ArraysById | None = None
    loss_scale: LossScale | None = None
    pending: GradAccumulator | None = None
    master_weights: ArraysById | None = None

    def averaged_model(self) -> Module:
        """Return the model with the moving average of its weights, if one is kept."""
        flat = FlatModule(self.model)
        dtypes = {leaf.id: leaf.array.dtype for leaf in flat.leaves}
        return flat.with_arrays(
            {id: x.astype(dtypes[id]) for id, x in (self.average or {}).items()}
        )


class StepReport(NamedTuple):
    """The scalars of one update.

    Attributes:
        loss: The weighted mean over its rows.
        weight: How much its rows count together. It is 0 if loss scaling skipped the step.
        gradient_norm: Over all parameters, before any clipping.
        learning_rate: If the step was given a schedule.
        faulty_param: The place in `model.params()` of a gradient that is not finite, or -1.
        extras: The weighted means of the `Output`'s.
        bad_index: If the loss writes, or reads integers, at traced indices: four integers, of which
            the second is an index that was out of range, or four zeros. The loss is then NaN.
    """

    loss: Array
    weight: Array
    gradient_norm: Array
    learning_rate: Array | None
    faulty_param: Array
    extras: ArraysById
    bad_index: Array | None = None
