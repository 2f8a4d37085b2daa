"""Calling a model in 16 bits, or with its blocks computed again in the backward pass."""

import functools
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.extend.core import get_opaque_trace_state

from burnjax.core import Module, Param, lift
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, children
from burnjax.core.scope import require_scope
from burnjax.nn.rnn import Recurrent
from burnjax.train.options import StepOptions
from burnjax.train.remat import blocks_of, recomputing


def as_configured(model: Module, options: StepOptions) -> Module:
    """Return the model to give to the loss. It must be called inside the `apply` now open."""
    dtype = None if options.precision == "float32" else options.precision
    if dtype is None and not options.activation_checkpointing:
        return model
    if dtype is not None:
        flat = FlatModule(model)
        floats = [leaf for leaf in flat.variables(Param) if is_float(leaf.array)]
        model = flat.with_arrays({leaf.id: leaf.array.astype(dtype) for leaf in floats})
    recomputed = list(blocks_of(model)) if options.activation_checkpointing else []
    scope = require_scope("choose its precision")
    scope.interceptor = functools.partial(_call, dtype, recomputed, scope.trace)
    return model


def _call(
    dtype: str | None,
    recomputed: list[Module],
    trace: object,
    module: Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Only a layer with weights rounds its input, so targets and raw features keep their digits.
    has_weights = isinstance(module, Recurrent) or any(
        isinstance(child, Param) for _, child in children(module)
    )
    if dtype is not None and has_weights and args and is_float(args[0]):
        args = (args[0].astype(dtype), *args[1:])
    forward = functools.partial(module.forward, *args, **kwargs)
    # Under a transform of the model's own, that transform decides what is kept.
    if module in recomputed and trace == get_opaque_trace_state():
        return lift(functools.partial(recomputing, module), forward)
    return forward()


_FIRST_FACTOR, _MAX_FACTOR = 2.0**15, 2.0**24
_STEPS_BEFORE_GROWING = 2000


class LossScale(struct.PyTreeNode):
    factor: Array
    calm_steps: Array  # Since the factor last changed.
    skipped_steps: Array

    @classmethod
    def start(cls) -> Self:
        return cls(jnp.float32(_FIRST_FACTOR), jnp.int32(0), jnp.int32(0))

    def should_skip(self, is_finite: Array) -> Array:
        """Whether the factor may be to blame for the gradient, so that its step is just skipped."""
        return ~is_finite & (self.factor > 1)

    def after(self, skips: Array) -> Self:
        grows = self.calm_steps + 1 >= _STEPS_BEFORE_GROWING
        factor = self.factor * jnp.where(skips, 0.5, jnp.where(grows, 2, 1))
        return self.replace(
            factor=jnp.minimum(factor, _MAX_FACTOR).astype(jnp.float32),
            calm_steps=jnp.where(skips | grows, 0, self.calm_steps + 1),
            skipped_steps=self.skipped_steps + skips,
        )
