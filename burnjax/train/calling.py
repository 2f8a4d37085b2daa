"""Calling a model in 16 bits, or with its blocks computed again in the backward pass."""

import functools
from collections.abc import Iterator
from typing import Any

from jax.extend.core import get_opaque_trace_state

from burnjax.core import Module, Param, lift
from burnjax.core.dtypes import is_float
from burnjax.core.scope import require_scope
from burnjax.core.tree import Flat, children
from burnjax.nn.recurrent import Recurrent
from burnjax.train.options import StepOptions
from burnjax.train.recomputing import recomputing


def as_configured(model: Module, options: StepOptions) -> Module:
    """Return the model to give to the loss. It must be called inside the `apply` now open."""
    dtype = None if options.precision == "float32" else options.precision
    if dtype is None and not options.activation_checkpointing:
        return model
    if dtype is not None:
        flat = Flat(model)
        floats = [slot for slot in flat.boxes(Param) if is_float(slot.array)]
        model = flat.with_arrays({slot.id: slot.array.astype(dtype) for slot in floats})
    recomputed = list(blocks_of(model)) if options.activation_checkpointing else []
    scope = require_scope("choose its precision")
    scope.interceptor = functools.partial(_call, dtype, recomputed, scope.trace)
    return model


def blocks_of(part: Any, is_listed: bool = False) -> Iterator[Module]:
    """Yield the outermost modules that lie in a list, a tuple or a dict."""
    if is_listed and isinstance(part, Module):
        yield part
        return
    for _, child in children(part):
        yield from blocks_of(child, not isinstance(part, Module))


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
