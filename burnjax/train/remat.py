"""Activation checkpointing that also saves memory on a CPU, where `jax.checkpoint` saves none."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from burnjax.core import Module, lift
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, KeyPath, children, dotted
from burnjax.core.surgery import with_forwards
from burnjax.ops._internal import barrier


def block_paths(part: Any, path: KeyPath = (), is_listed: bool = False) -> Iterator[str]:
    """Yield the paths of the outermost modules that lie in a list, a tuple or a dict."""
    if is_listed and isinstance(part, Module):
        yield dotted(path)
        return
    for name, child in children(part):
        yield from block_paths(child, (*path, name), not isinstance(part, Module))


def rematerialized(model: Module) -> Module:
    """Return a model whose blocks keep only their inputs for the backward pass."""
    blocks = set(block_paths(model))
    return with_forwards(model, lambda path, x: _checkpointed(x) if path in blocks else None)


def _checkpointed(block: Module) -> Callable[..., Any]:
    trace = get_opaque_trace_state()

    def call(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(block.forward, *args, **kwargs)
        # Under a transform of the model's own, that transform decides what is kept.
        if trace != get_opaque_trace_state():
            return run()
        return lift(functools.partial(_recomputing, block), run)

    return call


def _recomputing(block: Module, function: Callable[[], Any]) -> Callable[[], Any]:
    """Keep only what `function`, a call of `block`, reads. Run it again once it has a cotangent."""
    pure, inputs = jax.closure_convert(function)
    # A module refuses a gradient for its constants, statistics and frozen weights.
    trained = {id(array) for array in block.params().values()}
    untrained = {id(leaf.array) for leaf in FlatModule(block).leaves} - trained
    are_fixed = [id(x) in untrained for x in inputs]

    def again(*inputs: Array) -> Any:
        pairs = zip(inputs, are_fixed, strict=True)
        return pure(*(lax.stop_gradient(x) if is_fixed else x for x, is_fixed in pairs))

    def backward(inputs: tuple[Array, ...], cotangents: Any) -> Any:
        first = next(filter(is_float, jax.tree.leaves(cotangents)))
        return jax.vjp(again, *barrier(inputs, first))[1](cotangents)

    call = jax.custom_vjp(pure)
    call.defvjp(lambda *inputs: (pure(*inputs), inputs), backward)
    return lambda: call(*inputs)
