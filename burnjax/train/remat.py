"""Activation checkpointing that also saves memory on a CPU, where `jax.checkpoint` saves none."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax

from burnjax.core import Module
from burnjax.core.dtypes import is_float
from burnjax.core.flatten import FlatModule, children
from burnjax.ops.base.barrier import dependent_zero


def recomputing(block: Module, function: Callable[[], Any]) -> Callable[[], Any]:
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
        zero = dependent_zero(next(filter(is_float, jax.tree.leaves(cotangents))))
        return jax.vjp(again, *(x + zero.astype(x.dtype) for x in inputs))[1](cotangents)

    call = jax.custom_vjp(pure)
    call.defvjp(lambda *inputs: (pure(*inputs), inputs), backward)
    return lambda: call(*inputs)


def blocks_of(part: Any, is_listed: bool = False) -> Iterator[Module]:
    """Yield the outermost modules that lie in a list, a tuple or a dict."""
    if is_listed and isinstance(part, Module):
        yield part
        return
    for _, child in children(part):
        yield from blocks_of(child, not isinstance(part, Module))
